"""The body of a function: lines of LLVM's text, nested as its control flow is.

A value or an allocation can be used only in the block that defines it, and in the blocks inside that one.
"""

from typing import NamedTuple


class Allocation(NamedTuple):
    """Room on the stack. A variable's address is only ever loaded from and stored to."""

    name: str
    text: str  # the `alloca`, which belongs at the start of the function
    size: int  # in bytes
    is_variable: bool


class Arm(NamedTuple):
    label: str
    body: "Block"
    end: str  # the branch that leaves it


class Control(NamedTuple):
    """A branch into some arms, all of which come to the label `after`."""

    start: str
    arms: list[Arm]
    after: str
    is_apart: bool = False  # whether it should be a function of its own, however short it is


Statement = str | Allocation | Control
Block = list[Statement]


def lines(block: Block) -> list[str]:
    """Its text as a whole function's, with the allocations first."""
    allocations: list[str] = []
    code: list[str] = []

    def write(statements: Block) -> None:
        for statement in statements:
            if isinstance(statement, str):
                code.append(statement)
            elif isinstance(statement, Allocation):
                allocations.append(statement.text)
            else:
                code.append(statement.start)
                for label, body, end in statement.arms:
                    code.append(f"{label}:")
                    write(body)
                    code.append(end)
                code.append(f"{statement.after}:")

    write(block)
    return allocations + code
