"""The one way to the user's terminal, so that nothing is shown unredacted or read as markup."""

from rich.console import Console
from rich.text import Text

from harness.redact import redact

stdout = Console(highlight=False, soft_wrap=True)
stderr = Console(highlight=False, soft_wrap=True, stderr=True)


def say(text: str, style: str = "") -> None:
    stdout.print(Text(redact(text), style))


def complain(text: str) -> None:
    stderr.print(Text.assemble(("error: ", "bold red"), redact(text)))
