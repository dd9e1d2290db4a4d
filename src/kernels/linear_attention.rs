//! A state for each head, which each token fades, writes to with its key and value, and reads with its query.

use super::{kernel, parameters, trust};
use crate::error::Result;
use crate::ir::{DType, shape};
use crate::mlx::{self, Array, Kernel, Launch, Setting};

static KERNEL: Kernel = kernel!("linear_attention", [], strided: false);

/// A lane holds an eighth of a column, and as much of a key.
const MOST_DEPTH: i64 = 256;
const COLUMNS_IN_A_GROUP: i64 = 16;
const LONGEST_CHUNK: i64 = 16;
/// Of the floats in threadgroup memory, those for a chunk's keys, queries and decays.
const CHUNK_ROOM: i64 = 6144;
/// The kernel gets the length as a float.
const MOST_TOKENS: i64 = 1 << 24;

/// All but the state are `[batch, tokens, heads, size]`. Where one has fewer heads than there are states,
/// neighbouring states share one.
pub struct LinearAttention {
    pub queries: Array,
    pub keys: Array,
    pub values: Array,
    /// Logarithms, of size 1 or as long as a key.
    pub decay: Option<Array>,
    /// Of size 1. With it, a token writes only what the state does not yet recall for its key.
    pub rate: Option<Array>,
    /// `[batch, heads, key size, value size]`.
    pub state: Array,
    pub scale: f64,
}

impl LinearAttention {
    /// The outputs, `[batch, tokens, all heads' values]`, and the new state.
    pub fn run(&self) -> Result<[Array; 2]> {
        let [_, heads, depth, width] = shape::dims(self.state.shape(), "the state")?;
        let per_token = |it: &Option<Array>| it.as_ref().map_or(0, |it| it.shape()[2] * it.shape()[3]);
        let rows = 1 + self.readers() + i64::from(per_token(&self.decay) > heads);
        let chunk = LONGEST_CHUNK.min(CHUNK_ROOM / (rows * 32 * shape::ceil_div(depth, 32)).max(1));
        let sizes = [
            ("HEADS", heads),
            ("QUERY_HEADS", self.queries.shape()[2]),
            ("KEY_HEADS", self.keys.shape()[2]),
            ("DEPTH", depth),
            ("WIDTH", width),
            ("DECAYS", per_token(&self.decay)),
            ("RATES", per_token(&self.rate)),
            ("CHUNK", chunk),
        ];
        let mut settings =
            vec![("T", Setting::Type(self.values.dtype())), ("S", Setting::Type(self.state.dtype()))];
        settings.extend(sizes.map(|(name, size)| (name, Setting::Int(size as u16))));
        let trial = || {
            let sample = self.sample(chunk + 1)?;
            Ok(sample.launch(&settings)?.into_iter().zip(sample.compose()?).collect())
        };
        let applies = self.state.dtype() != DType::F64
            && sizes.iter().all(|it| it.1 <= u16::MAX.into())
            && (1..=MOST_DEPTH).contains(&depth)
            && chunk > 0
            && !self.values.is_empty()
            && self.values.shape()[1] <= MOST_TOKENS;
        match applies && trust::allows(&KERNEL, &settings, trial)? {
            true => self.launch(&settings),
            false => self.compose(),
        }
    }

    /// The query heads for each state.
    fn readers(&self) -> i64 {
        (self.queries.shape()[2] / self.state.shape()[1]).max(1)
    }

    fn sample(&self, tokens: i64) -> Result<Self> {
        let like =
            |it: &Array, seed| trust::sample(&[&[1, tokens], &it.shape()[2..]].concat(), it.dtype(), seed);
        Ok(Self {
            queries: like(&self.queries, 0)?,
            // Longer keys would make the state grow with each token.
            keys: like(&self.keys, 1)?.mul((self.keys.shape()[3] as f64).powf(-0.5))?,
            values: like(&self.values, 2)?,
            decay: self.decay.as_ref().map(|it| like(it, 3)?.abs()?.mul(-0.125)).transpose()?,
            rate: self.rate.as_ref().map(|it| like(it, 4)?.abs()).transpose()?,
            state: trust::sample(&shape::splice(self.state.shape(), 0, &[1]), self.state.dtype(), 5)?,
            scale: 0.5,
        })
    }

    fn launch(&self, settings: &[(&'static str, Setting)]) -> Result<[Array; 2]> {
        let ([batch, tokens, heads, width], dtype) =
            (shape::dims(self.values.shape(), "V")?, self.values.dtype());
        mlx::count_elements(tokens * self.state.size() / 4);
        // As the model has them, which undoes the split into heads.
        let whole = |it: &Array| it.reshape(&[batch, tokens, it.shape()[2] * it.shape()[3]]);
        KERNEL.launch(&Launch {
            settings,
            inputs: &[
                ("q", &whole(&self.queries)?),
                ("k", &whole(&self.keys)?),
                ("v", &whole(&self.values)?),
                ("decay", &whole(self.decay.as_ref().unwrap_or(&self.keys))?),
                ("rate", &whole(self.rate.as_ref().unwrap_or(&self.keys))?),
                ("past", &self.state),
                ("numbers", &parameters(DType::F32, &[tokens as f64, self.scale])?),
            ],
            outputs: &[
                ("y", &[batch, tokens, heads * self.readers() * width], dtype),
                ("present", self.state.shape(), self.state.dtype()),
            ],
            threadgroups: batch * heads * shape::ceil_div(width, COLUMNS_IN_A_GROUP),
        })
    }

    fn compose(&self) -> Result<[Array; 2]> {
        let ([batch, tokens, heads, width], readers) =
            (shape::dims(self.values.shape(), "V")?, self.readers());
        // `[batch, tokens, heads, rows, size]`.
        let by_state = |x: &Array| {
            let [own, size] = [2, 3].map(|axis| x.shape()[axis]);
            let shared =
                x.widen()?.insert_axis(3)?.broadcast_to(&[batch, tokens, own, (heads / own).max(1), size])?;
            shared.reshape(&[batch, tokens, heads, (own / heads).max(1), size])
        };
        let (queries, keys, values) =
            (by_state(&self.queries)?, by_state(&self.keys)?, by_state(&self.values)?);
        let fades = self.decay.as_ref().map(|it| by_state(it)?.exp()?.transposed()).transpose()?;
        let rates = self.rate.as_ref().map(by_state).transpose()?;
        let mut state = self.state.widen()?;
        let mut outputs = vec![Array::zeros(&[batch, 0, heads * readers * width], state.dtype())?];
        for token in 0..tokens {
            let at = |x: &Array| x.select(1, token);
            if let Some(fades) = &fades {
                state = state.mul(at(fades)?)?;
            }
            let written = match &rates {
                Some(rates) => at(&values)?.sub(at(&keys)?.matmul(&state)?)?.mul(at(rates)?),
                None => at(&values),
            }?;
            state = state.add(at(&keys)?.transposed()?.mul(written)?)?;
            outputs.push(at(&queries)?.matmul(&state)?.reshape(&[batch, 1, heads * readers * width])?);
        }
        Ok([
            Array::concat(&outputs, 1)?.mul(self.scale)?.cast(self.values.dtype())?,
            state.cast(self.state.dtype())?,
        ])
    }
}
