//! Lays a decoder's new tokens out for attention and for its cache, and rotates them. Composed, that takes a
//! dozen primitives in every layer, and they are built anew for each token.

use super::{Rotation, kernel, trust};
use crate::error::{Result, ensure};
use crate::ir::{DType, shape};
use crate::mlx::{Array, Kernel, Launch, Setting, THREADS};

static ROTATE: Kernel = kernel!("rotate_heads", [], strided: true);

pub struct NewTokens {
    /// `[B, S, heads * D]`. Without a key and a value, their heads follow the query's.
    pub query: Array,
    pub key_and_value: Option<[Array; 2]>,
    pub heads: i64,
    pub key_heads: i64,
    pub tables: Option<Tables>,
}

/// Each is `[B or 1, S, pairs]`.
#[derive(Clone)]
pub struct Tables {
    pub cos: Array,
    pub sin: Array,
    pub interleaved: bool,
}

type Settings = [(&'static str, Setting); 7];

impl NewTokens {
    /// `[B, heads, S, D]`, once the inputs are seen to fit each other.
    pub fn query_shape(&self) -> Result<[i64; 4]> {
        let (what, count) = match self.key_and_value {
            Some(_) => ("the query", self.heads),
            None => ("the packed query", self.all_heads()),
        };
        let [batch, length, width] = shape::dims(self.query.shape(), what)?;
        ensure!(
            width % count == 0,
            "{what} has shape {:?}, which does not split into {count} heads",
            self.query.shape()
        );
        let head = width / count;
        for (input, what) in self.key_and_value.iter().flatten().zip(["the key", "the value"]) {
            shape::expect(input.shape(), &[batch, length, self.key_heads.saturating_mul(head)], what)?;
        }
        Ok([batch, self.heads, length, head])
    }

    fn all_heads(&self) -> i64 {
        self.key_heads.saturating_mul(2).saturating_add(self.heads)
    }

    /// Applies an RMS norm to each head of the queries and of the keys.
    pub fn normalize_heads(&mut self, [query_gain, key_gain]: [Array; 2], epsilon: f64) -> Result<()> {
        let [.., head] = self.query_shape()?;
        let part = |first: i64, count: i64| self.query.narrow(2, first * head, count * head);
        let (query, [key, value]) = match self.key_and_value.clone() {
            Some(both) => (self.query.clone(), both),
            None => {
                let [key, value] = [0, self.key_heads].map(|it| part(self.heads + it, self.key_heads));
                (part(0, self.heads)?, [key?, value?])
            }
        };
        let normalized = |x: &Array, heads, gain: &Array, what| {
            shape::expect(gain.shape(), &[head], what)?;
            x.split_axis(2, &[heads, head])?.rms_norm(Some(gain), epsilon as f32)?.reshape(x.shape())
        };
        self.query = normalized(&query, self.heads, &query_gain, "q_norm_weight")?;
        self.key_and_value = Some([normalized(&key, self.key_heads, &key_gain, "k_norm_weight")?, value]);
        Ok(())
    }

    /// The queries, and the keys and values as one `[2 B, key heads, S, D]`.
    pub fn lay_out(&self) -> Result<[Array; 2]> {
        let dims = self.query_shape()?;
        let Some(settings) = self.settings(dims) else { return self.compose(dims) };
        let trial = || {
            let (sample, dims) = (self.sample()?, [2, self.heads, 3, dims[3]]);
            Ok(sample.launch(dims, &settings)?.into_iter().zip(sample.compose(dims)?).collect())
        };
        match trust::allows(&ROTATE, &settings, trial)? {
            true => self.launch(dims, &settings),
            false => self.compose(dims),
        }
    }

    /// `None` if the kernel does not apply. The composed form names what is wrong with tables.
    fn settings(&self, [batch, _, length, head]: [i64; 4]) -> Option<Settings> {
        let pairs = match &self.tables {
            Some(Tables { cos, sin, .. }) => match *cos.shape() {
                [rows, tokens, pairs]
                    if [1, batch].contains(&rows) && tokens == length && sin.shape() == cos.shape() =>
                {
                    Some(pairs).filter(|pairs| (1..=head / 2).contains(pairs))?
                }
                _ => return None,
            },
            None => 0,
        };
        let size = shape::size(&[batch, length, self.all_heads(), head]).ok()?;
        let int = |value: i64| value.try_into().ok().map(Setting::Int);
        (head % 2 == 0 && (1..i64::from(i32::MAX)).contains(&size) && self.query.dtype() != DType::F64)
            .then_some([
                ("T", Setting::Type(self.query.dtype())),
                ("HEADS", int(self.heads)?),
                ("KEY_HEADS", int(self.key_heads)?),
                ("HEAD", int(head)?),
                ("PAIRS", int(pairs)?),
                ("INTERLEAVED", Setting::Bool(self.tables.as_ref().is_some_and(|it| it.interleaved))),
                ("PACKED", Setting::Bool(self.key_and_value.is_none())),
            ])
    }

    /// Two sequences of three tokens.
    fn sample(&self) -> Result<Self> {
        let like = |it: &Array, seed| trust::sample(&[2, 3, it.shape()[2]], it.dtype(), seed);
        Ok(Self {
            query: like(&self.query, 0)?,
            key_and_value: match &self.key_and_value {
                Some([key, value]) => Some([like(key, 1)?, like(value, 2)?]),
                None => None,
            },
            tables: match &self.tables {
                Some(it) => Some(Tables { cos: like(&it.cos, 3)?, sin: like(&it.sin, 4)?, ..*it }),
                None => None,
            },
            ..*self
        })
    }

    fn launch(&self, dims: [i64; 4], settings: &Settings) -> Result<[Array; 2]> {
        let ([batch, _, length, head], query) = (dims, &self.query);
        // The query stands in for what the kernel does not read apart.
        let [key, value] = self.key_and_value.as_ref().map_or([query; 2], |both| both.each_ref());
        let [cos, sin] = self.tables.as_ref().map_or([query; 2], |it| [&it.cos, &it.sin]);
        ROTATE.launch(&Launch {
            settings,
            inputs: &[("query", query), ("key", key), ("value", value), ("cosines", cos), ("sines", sin)],
            outputs: &[
                ("queries", &dims, query.dtype()),
                ("rows", &[2 * batch, self.key_heads, length, head], query.dtype()),
            ],
            threadgroups: shape::ceil_div(batch * length * self.all_heads() * head / 2, THREADS),
        })
    }

    fn compose(&self, [batch, heads, length, head]: [i64; 4]) -> Result<[Array; 2]> {
        let split = |x: &Array, count| x.reshape(&[batch, length, count, head])?.transpose(&[0, 2, 1, 3]);
        let rotation =
            self.tables.as_ref().map(|it| Rotation::new(&it.cos, &it.sin, it.interleaved)).transpose()?;
        let rotated = |x: Array| rotation.as_ref().map_or(Ok(x.clone()), |it| it.apply(&x));
        let (queries, keys, values) = match &self.key_and_value {
            Some([key, value]) => (
                rotated(split(&self.query, heads)?)?,
                rotated(split(key, self.key_heads)?)?,
                split(value, self.key_heads)?,
            ),
            None => {
                let all = split(&self.query, self.all_heads())?;
                let turned = rotated(all.narrow(1, 0, heads + self.key_heads)?)?;
                let values = all.narrow(1, heads + self.key_heads, self.key_heads)?;
                (turned.narrow(1, 0, heads)?, turned.narrow(1, heads, self.key_heads)?, values)
            }
        };
        Ok([queries, Array::concat(&[keys, values], 0)?])
    }
}
