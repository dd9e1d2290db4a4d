"""Takes the sequences of one batch forward, a step at a time."""

from typing import NamedTuple

from ._batches import Batch, Choice, Chosen, Outcome, Step, new_batch
from ._decoder import Decoder
from ._sequence import Sequence, common_length


class _Running(NamedTuple):
    # It is not a piece from within a prompt.
    gives_tokens: bool
    guess: list[int]


class Group:
    def __init__(self, decoder: Decoder, sequences: list[Sequence], batch: Batch | None = None) -> None:
        self.decoder, self.sequences, self.batch = decoder, sequences, batch or new_batch(decoder)
        # Its caches are lost. Sequences that have not ended must be computed again.
        self.is_broken = False
        self._running: _Running | None = None

    @classmethod
    def joined(cls, groups: list["Group"]) -> "Group":
        """Of their sequences that go on. No step may be running."""
        decoder, staying = groups[0].decoder, [it for group in groups for it in group.live]
        longest = max(it.cached for it in staying)
        sources = [
            (group.batch, group.rows_of(index) | {"to": decoder.first_row(it.cached, longest)})
            for group in groups
            for index, it in enumerate(group.sequences)
            if it in staying
        ]
        return cls(decoder, staying, new_batch(decoder, sources))

    def rows_of(self, index: int) -> dict[str, int]:
        """Where that sequence lies in the batch's caches."""
        count, longest = self.sequences[index].cached, max(it.cached for it in self.sequences)
        first = self.decoder.first_row(count, longest)
        return {"sequence": index, "sequences": len(self.sequences), "from": first, "count": count}

    @property
    def live(self) -> list[Sequence]:
        return [it for it in self.sequences if not it.ending]

    @property
    def can_be_joined(self) -> bool:
        """Its sequences each need one token a step from now on."""
        return self.decoder.can_batch and all(
            it.cached >= max(len(it.tokens) - 1, it.prompt_length) and not it.stays_alone
            for it in self.sequences
        )

    def advance(self, stays_as_it_is: bool) -> None:
        """Finishes a step. Unless the group is about to be joined with another, it may start the next."""
        if not self._running:
            self._start_with_known_tokens(may_guess=stays_as_it_is)
        if stays_as_it_is and self._may_look_ahead():
            self._start(None, [it.choice(ahead=1) for it in self.sequences], _Running(True, []))
        else:
            self.finish()

    def finish(self) -> None:
        if self._running:
            ended, self._running = self._running, None
            self._take(ended, self.batch.finish())

    def _wants_to_guess(self) -> bool:
        first, *others = self.sequences
        return bool(not others and first.speculation and first.speculation.is_due(first.tokens))

    def _may_look_ahead(self) -> bool:
        """After a guess, the next step's place is not known until the guess is judged."""
        return (
            self.batch.overlaps
            and self._running == _Running(True, [])
            and all(not it.ending and len(it.tokens) + 1 < it.limit for it in self.sequences)
            and not self._wants_to_guess()
            and not self.sequences[0].sampling.timing
        )

    def _start_with_known_tokens(self, may_guess: bool) -> None:
        first, piece = self.sequences[0], self.decoder.prefill_piece
        tokens, guess = [it.tokens[it.cached :][:piece] for it in self.sequences], []
        gives_tokens = first.cached + len(tokens[0]) == len(first.tokens)
        room = first.limit - len(first.tokens) - 1
        if may_guess and gives_tokens and room and first.speculation and self._wants_to_guess():
            guess = first.speculation.guesser.guess(first.tokens, min(first.speculation.most, room))
        choices = [
            it.choice(count, guess[:count]) for it in self.sequences for count in range(len(guess) + 1)
        ]
        self._start([it + guess for it in tokens], choices, _Running(gives_tokens, guess))

    def _start(self, tokens: list[list[int]] | None, choices: list[Choice], running: _Running) -> None:
        first, added = self.sequences[0], len(tokens[0]) if tokens else 1
        precautions = {key: any(it.precautions[key] for it in self.sequences) for key in first.precautions}
        held = [it.cached for it in self.sequences]
        outcome = self.batch.advance(Step(held, added, tokens, first.fixed, choices, precautions))
        for sequence in self.sequences:
            sequence.cached += added
        ended, self._running = self._running, running
        self._take(ended, outcome)

    def _take(self, ended: _Running | None, outcome: Outcome) -> None:
        if ended and outcome.tokens:
            for sequence in self.live:
                sequence.steps += 1
            if ended.guess:
                self._judge(ended.guess, outcome.tokens)
            elif ended.gives_tokens:
                for sequence, token in zip(self.sequences, outcome.tokens):
                    sequence.add(token)
        if outcome.failure:
            self.is_broken, self._running = True, None
            for sequence in self.live:
                if outcome.remedy:
                    sequence.cached, sequence.precautions = 0, outcome.remedy
                elif len(self.sequences) > 1:
                    sequence.cached, sequence.stays_alone = 0, True
                else:
                    sequence.fail(RuntimeError(f"ort-mlx: {outcome.failure}"))

    def _judge(self, guess: list[int], chosen: list[Chosen]) -> None:
        """Each chosen token is right if the guess was right up to it. The cache is rewound to those."""
        [sequence] = self.sequences
        if len(chosen) <= len(guess):
            # The model has logits for its last token only.
            sequence.speculation = None
        elif sequence.speculation:
            accepted = common_length(guess, (token for token, _ in chosen))
            for token in chosen[: accepted + 1]:
                sequence.add(token)
            sequence.speculation.note(accepted, len(sequence.tokens))
        sequence.cached = len(sequence.tokens) - 1
