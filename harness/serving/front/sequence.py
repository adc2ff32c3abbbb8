"""One sequence and its progress, kept outside the engine so that it outlives it."""

from collections.abc import Callable

from harness.serving.wire import Reference, Submit, Update


class Sequence:
    def __init__(self, order: Submit | Reference, deliver: Callable[[Update], None]) -> None:
        self.order = order
        self.generated = list(order.generated) if isinstance(order, Submit) else []
        self.done = False
        self._deliver = deliver
        self._prompt_scored = False

    def remainder(self, id: int) -> Submit | Reference:
        """The order that makes an engine go on from the last token."""
        if isinstance(self.order, Reference):
            return self.order.model_copy(update={"id": id})
        wants_scores = self.order.prompt_logprobs and not self.generated
        return self.order.model_copy(
            update={"id": id, "generated": list(self.generated), "prompt_logprobs": wants_scores}
        )

    def record(self, update: Update) -> None:
        if self.done:
            return
        if self._prompt_scored and update.prompt is not None:
            update = update.model_copy(update={"prompt": None})
        self._prompt_scored |= update.prompt is not None
        self.generated += [token.id for token in update.tokens]
        self.done = update.finish is not None
        self._deliver(update)

    def fail(self, message: str) -> None:
        self.record(Update(id=self.order.id, finish="error", error=message))
