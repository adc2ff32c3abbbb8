"""One submitted sequence, from its prompt to its last token."""

from harness.serving.engine.runner import BatchRow, Logits
from harness.serving.engine.sampling import NoToken, Sampler, log_softmax, require_finite
from harness.serving.wire import Submit, Token, Update

# A page to be copied before the next step: the source and the target.
Fork = tuple[int, int]


class Generation:
    def __init__(self, order: Submit, vocabulary: int) -> None:
        self.order = order
        self.replica = 0
        self.forks: list[Fork] = []
        # The pages of each slot that it holds.
        self._slots: list[list[int]] = []
        self._sampler = Sampler(order.sampling, order.prompt, vocabulary)
        self._generated = list(order.generated)
        self._given = order.prompt + order.generated
        # Positions that are in the cache.
        self._cached = 0
        self._scored: list[Token] = []

    @property
    def prefilling(self) -> bool:
        return self._cached < len(self._given)

    def place(self, replica: int, slots: list[list[int]]) -> None:
        self.replica, self._slots = replica, slots

    def rows(self, chunk: int) -> list[BatchRow]:
        """Return the rows to run next."""
        if not self.prefilling:
            return self._decoding_rows()
        tokens = self._given[self._cached : self._cached + chunk]
        is_last = self._cached + len(tokens) == len(self._given)
        wanted = len(tokens) if self.order.prompt_logprobs else int(is_last)
        return [self._row(self._slots[0], tokens, wanted)]

    def advance(self, rows: list[BatchRow], logits: list[Logits]) -> Update | None:
        """Take in the results of `rows`. None if there is nothing to tell yet."""
        scoring = self.prefilling and self.order.prompt_logprobs
        self._cached += len(rows[0].tokens)
        try:
            for row_logits in logits:
                require_finite(row_logits)
            if scoring:
                self._score_prompt(rows[0].start, logits[0])
            if self.prefilling:
                return None
            if self.order.max_new_tokens:
                update = self._extend([row_logits[-1] for row_logits in logits])
            else:
                update = Update(id=self.order.id, finish="length")
        except NoToken as error:
            return Update(id=self.order.id, finish="error", error=str(error))
        if scoring:
            return (update or Update(id=self.order.id)).model_copy(update={"prompt": self._scored})
        return update

    def _row(self, pages: list[int], tokens: list[int], wanted: int = 1) -> BatchRow:
        return BatchRow(
            replica=self.replica, pages=pages, start=self._cached, tokens=tokens, wanted=wanted
        )

    def _decoding_rows(self) -> list[BatchRow]:
        return [self._row(self._slots[0], self._generated[-1:])]

    def _score_prompt(self, start: int, logits: Logits) -> None:
        following = self.order.prompt[start + 1 : start + 1 + len(logits)]
        self._scored += [
            self._sampler.describe(token, log_softmax(row), self.order.logprobs or 0)
            for token, row in zip(following, logits, strict=False)
        ]

    def _extend(self, logits: list[Logits]) -> Update | None:
        order = self.order
        chosen = self._sampler.choose(logits[0], self._generated)
        self._generated.append(chosen)
        if order.logprobs is None:
            token = Token(id=chosen)
        else:
            token = self._sampler.describe(chosen, log_softmax(logits[0]), order.logprobs)
        if chosen in order.stop_ids:
            return Update(id=order.id, tokens=[token], finish="stop")
        is_full = len(self._generated) >= order.max_new_tokens
        return Update(id=order.id, tokens=[token], finish="length" if is_full else None)
