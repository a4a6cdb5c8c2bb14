"""Running a loop on a GPU: choosing a layout, driving the kernels, and checking them."""
