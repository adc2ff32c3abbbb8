"""The `serve.` keys. Their defaults and meanings are in `conf/serve.yaml`."""

from typing import Annotated

from pydantic import Field

from harness.config.schema import Section, Text


class ServeConfig(Section):
    host: Text
    port: Annotated[int, Field(ge=0, le=65535)]
    queue: Text | None
