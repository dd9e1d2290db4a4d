//! Chooses tokens from logits, on the device.
//!
//! A draw is the greatest score after adding Gumbel noise. The noise depends on its key alone, so a sequence gets
//! the same tokens alone, in a batch and with speculation, and a draft model tends to draw as its target does.

use std::sync::Arc;

use serde::Deserialize;

use crate::error::{Result, ensure};
use crate::exec::Pending;
use crate::ir::{DType, Number, shape};
use crate::mlx::{Array, Combine};

/// Below this, dividing could overflow, and differences between logits are rounding anyway.
const LEAST_TEMPERATURE: f64 = 1e-6;

/// How one token is chosen. The steps apply in this order.
#[derive(Deserialize)]
pub struct Choice {
    /// Added to the logits.
    #[serde(deserialize_with = "crate::requests::objects::optional_array")]
    bias: Option<Array>,
    timing: Option<Timing>,
    repetition_penalty: f64,
    /// The tokens that the penalty is for.
    seen: Vec<i64>,
    /// 0 takes the best token.
    temperature: f64,
    /// 0 keeps all.
    top_k: i64,
    top_p: f64,
    min_p: f64,
    key: [u32; 2],
    /// The host wants the logits too, as the model gave them.
    shows_logits: bool,
}

/// What Whisper may say next, as two ranges of tokens. Its doubt about a time is spread over many timestamps, so
/// one of them is taken whenever together they are likelier than the best word.
#[derive(Clone, Copy, Deserialize)]
struct Timing {
    words: [i64; 2],
    times: [i64; 2],
}

impl Timing {
    fn apply(self, scores: &Array) -> Result<Array> {
        let tokens = Array::iota(scores.shape()[1], DType::I32)?;
        let only =
            |[from, to]: [i64; 2]| scores.or_else(&tokens.ge(from)?.and(tokens.lt(to)?)?, f64::NEG_INFINITY);
        let (words, times) = (only(self.words)?, only(self.times)?);
        let against_the_best_word = times.sub(words.max(&[1])?.maximum(f64::from(f32::MIN))?)?;
        times.or_else(&against_the_best_word.exp()?.sum(&[1])?.gt(1)?, words.maximum(&times)?)
    }
}

/// Tokens on the device.
pub struct Chosen {
    /// `[N, 1]`.
    pub tokens: Array,
    /// All are below this.
    pub vocabulary: i64,
    /// For each token.
    logits: Vec<Option<Array>>,
}

/// A token on the host, with its logits if they were asked for.
pub type Token = (i64, Option<Vec<f64>>);

impl Chosen {
    /// Once their step is finished.
    pub fn read(&self) -> Vec<Token> {
        let shown = |it: &Array| it.view().expect("the step shows it").to_shared();
        let logits = self.logits.iter().map(|row| row.as_ref().map(|it| shown(it).floats()));
        shown(&self.tokens).ints().into_iter().zip(logits).collect()
    }
}

struct Choices<'a>(&'a [Choice]);

/// Chooses after the last tokens of each sequence, from logits `[sequences, tokens, vocabulary]`. A model that has
/// them for its last token alone gives fewer than were asked for. `unlisted` has one more seen token for each
/// sequence, which the host does not know yet.
pub fn choose(
    logits: &Array,
    choices: &[Choice],
    unlisted: Option<&Array>,
    pending: &mut Pending,
) -> Result<Chosen> {
    let [sequences, tokens, vocabulary] = shape::dims(logits.shape(), "the logits")?;
    ensure!(!logits.is_empty(), "the logits have shape {:?}, expected no empty axis", logits.shape());
    let rows = tokens.min(choices.len() as i64 / sequences);
    let (logits, choices) =
        (logits.narrow(1, tokens - rows, rows)?.as_matrix(2)?, &choices[..(sequences * rows) as usize]);
    let is_finite = |greatest: Number| {
        ensure!(
            greatest.float().is_finite(),
            "the greatest is {}, expected a finite number",
            greatest.float()
        );
        Ok(())
    };
    pending.judge("the logits".into(), &logits.max_of_all()?, Arc::new(is_finite))?;

    let (choices, mut scores) = (Choices(choices), logits.clone());
    if choices.any(|it| it.bias.is_some()) {
        scores = choices.biased(&scores.widen()?)?;
    }
    // A model with an encoder has no batch and no guesses.
    if let [Choice { timing: Some(timing), .. }] = choices.0 {
        scores = timing.apply(&scores.widen()?)?;
    }
    if choices.any(|it| it.repetition_penalty != 1.0) {
        scores = choices.penalized(&scores.widen()?, unlisted)?;
    }
    if choices.any(|it| it.temperature > 0.0) {
        scores = choices.with_noise(&scores.widen()?)?;
    }
    let tokens = scores.arg_extreme(1, true)?.contiguous()?;
    pending.show(&tokens);
    let row =
        |(index, choice): (i64, &Choice)| choice.shows_logits.then(|| logits.select(0, index)?.contiguous());
    let logits = (0..).zip(choices.0).map(|it| row(it).transpose()).collect::<Result<Vec<_>>>()?;
    logits.iter().flatten().for_each(|row| pending.show(row));
    Ok(Chosen { tokens, vocabulary, logits })
}

impl Choices<'_> {
    fn any(&self, test: impl Fn(&Choice) -> bool) -> bool {
        self.0.iter().any(test)
    }

    fn column(&self, of: impl Fn(&Choice) -> f64) -> Result<Array> {
        Array::vector(DType::F32, self.0.iter().map(of))?.along(0, 2)
    }

    /// `row` gives `None` for zeros.
    fn matrix(&self, width: i64, row: impl Fn(&Choice) -> Option<Result<Array>>) -> Result<Array> {
        let rows = self.0.iter().map(|it| row(it).unwrap_or_else(|| Array::zeros(&[width], DType::F32)));
        Array::stack(&rows.collect::<Result<Vec<_>>>()?, 0)
    }

    fn biased(&self, scores: &Array) -> Result<Array> {
        scores.add(self.matrix(scores.shape()[1], |it| it.bias.clone().map(Ok))?)
    }

    fn penalized(&self, scores: &Array, unlisted: Option<&Array>) -> Result<Array> {
        let width = scores.shape()[1];
        let places = (0..).zip(self.0).flat_map(|(row, choice)| {
            choice
                .seen
                .iter()
                .filter(|token| (0..width).contains(token))
                .map(move |token| row * width + token)
        });
        let places = Array::vector(DType::I32, places)?;
        let ones = Array::full(&[places.size(), 1], 1, DType::F32)?;
        let marks =
            Array::zeros(&[scores.size(), 1], DType::F32)?.scatter_rows(&places, &ones, Combine::Replace)?;
        let mut seen = marks.reshape(scores.shape())?.gt(0)?;
        if let Some(tokens) = unlisted {
            seen = seen.or(Array::iota(width, tokens.dtype())?.eq(tokens)?)?;
        }
        let penalty = self.column(|it| it.repetition_penalty)?;
        scores.mul(&penalty)?.or_else(&scores.lt(0)?, scores.div(&penalty)?)?.or_else(&seen, scores)
    }

    fn with_noise(&self, scores: &Array) -> Result<Array> {
        let width = scores.shape()[1];
        let scaled =
            scores.sub(scores.max(&[1])?)?.div(self.column(|it| it.temperature.max(LEAST_TEMPERATURE))?)?;
        let mut floor = self.column(|it| it.min_p.ln())?;
        if self.any(|it| it.top_k > 0 || it.top_p < 1.0) {
            floor = floor.maximum(self.least_of_the_top(&scaled)?)?;
        }
        let gumbel = |key: [u32; 2]| {
            let uniform = Array::vector(DType::U32, key.map(i64::from))?.draw_uniform(&[width])?;
            uniform.maximum(f64::from(f32::MIN_POSITIVE))?.log()?.neg()?.log()?.neg()
        };
        let noise = self.matrix(width, |it| (it.temperature > 0.0).then(|| gumbel(it.key)))?;
        scaled.add(noise)?.or_else(&scaled.ge(floor)?, f64::NEG_INFINITY)
    }

    /// The least score that `top_k` and then `top_p` keep. The greatest score of each row must be 0.
    fn least_of_the_top(&self, scaled: &Array) -> Result<Array> {
        let sorted = scaled.take_along(&scaled.neg()?.argsort(1)?, 1)?;
        let count = self.column(|it| if it.top_k > 0 { it.top_k as f64 } else { f64::INFINITY })?;
        let counted = Array::iota(scaled.shape()[1], DType::F32)?.lt(count)?;
        let weights = sorted.exp()?.or_else(&counted, 0)?;
        // With a share of exactly 1, rounding would cut off the tail.
        let share = self.column(|it| if it.top_p < 1.0 { it.top_p } else { f64::INFINITY })?;
        let needed = weights.cumulative_sum(1, false, false)?.le(weights.sum(&[1])?.mul(share)?)?;
        sorted.or_else(&counted.and(needed)?, 0)?.min(&[1])
    }
}
