//! Scaled dot-product attention, steered onto the path that Metal fuses.

use super::reduction::kernel_dtype;
use crate::error::{Result, ensure};
use crate::ir::{DType, shape};
use crate::mlx::call::build;
use crate::mlx::device::{self, Backend};
use crate::mlx::guard::{self, AttentionSizes};
use crate::mlx::{Array, Operand, tally};

#[derive(Clone)]
pub enum Mask {
    None,
    /// The last query sees every key, and each earlier one a key less. Needs as many keys as queries.
    Causal,
    /// Added to the scores. It must have been through `Array::to_attention_mask`.
    Additive(Array),
}

impl Array {
    /// An additive mask that is safe for the fused kernels, which multiply it by log2(e). That would turn
    /// the customary lowest float into -inf. Quartering keeps the order and the ties of such values.
    pub fn to_attention_mask(&self) -> Result<Self> {
        const HUGE: f64 = -1e30;
        match self.dtype() {
            DType::F16 => Ok(self.clone()),
            _ => self.or_else(&self.gt(HUGE)?, self.mul(0.25)?),
        }
    }

    /// A mask in a kernel's type. What is finite stays so, since a row of -inf means something else.
    pub fn to_mask_in(&self, dtype: DType) -> Result<Self> {
        if dtype != DType::F16 || self.dtype() == dtype {
            return self.cast(dtype);
        }
        self.or_else(&self.eq(f64::NEG_INFINITY)?, self.maximum(f64::from(half::f16::MIN))?)?.cast(dtype)
    }

    /// Checks that queries `[B, H, Lq, D]`, keys `[B, Hkv, Lk, D]`, values `[B, Hkv, Lk, Dv]` and a mask
    /// go together.
    pub fn attention_sizes(q: &Self, k: &Self, v: &Self, mask: Option<&Self>) -> Result<AttentionSizes> {
        let [batch, heads, queries, head] = shape::dims(q.shape(), "the query")?;
        let [_, key_heads, keys, _] = shape::dims(k.shape(), "the key")?;
        let [.., value_head] = shape::dims::<4>(v.shape(), "the value")?;
        shape::expect(k.shape(), &[batch, key_heads, keys, head], "the key")?;
        shape::expect(v.shape(), &[batch, key_heads, keys, value_head], "the value")?;
        ensure!(
            heads > 0 && key_heads > 0 && heads % key_heads == 0,
            "{heads} query heads cannot share {key_heads} key heads"
        );
        let (scores, mask) = ([batch, heads, queries, keys], mask.map_or(&[][..], Self::shape));
        ensure!(
            shape::broadcasts_to(mask, &scores),
            "the mask has shape {mask:?}, which does not broadcast to the scores' {scores:?}"
        );
        Ok(AttentionSizes { queries, keys, group: heads / key_heads, head, value_head })
    }

    /// For queries `[B, H, L, D]`: the head size to which `attend` would pad the keys and values for one of them.
    pub fn padded_head_for_a_token(&self, key_heads: i64) -> Result<i64> {
        let [_, heads, _, head] = shape::dims(self.shape(), "the query")?;
        let sizes = AttentionSizes { queries: 1, keys: 1, group: heads / key_heads, head, value_head: head };
        let pads = device::selected()?.backend != Backend::Cuda;
        Ok(guard::metal_fused_head(sizes).filter(|_| pads).unwrap_or(head))
    }

    pub fn attention_stores_scores(sizes: AttentionSizes) -> Result<bool> {
        Ok(guard::metal_fused_head(sizes).is_none() || device::selected()?.backend == Backend::Cpu)
    }

    /// `self` is the queries. The result for one whose mask is all -inf differs by kernel, so callers who
    /// care replace it.
    pub fn attend(
        &self,
        keys: &Self,
        values: &Self,
        scale: f64,
        mask: &Mask,
        sinks: Option<&Self>,
    ) -> Result<Self> {
        let additive = if let Mask::Additive(mask) = mask { Some(mask) } else { None };
        let sizes = Self::attention_sizes(self, keys, values, additive)?;
        let (scores, value_head) = (shape::splice(self.shape(), 3, &[sizes.keys]), sizes.value_head);
        if self.is_empty() || values.is_empty() {
            return Self::zeros(&shape::splice(self.shape(), 3, &[value_head]), self.dtype());
        }

        let (fused_head, is_half) = (guard::metal_fused_head(sizes), self.dtype().widened() != self.dtype());
        // Metal would store the scores in half precision.
        if fused_head.is_none() && is_half {
            return self.widened(|q| q.attend(&keys.widen()?, &values.widen()?, scale, mask, sinks));
        }
        tally::count(|it| {
            it.attention_in_half_precision += usize::from(is_half);
            it.attention_fused_on_metal += usize::from(fused_head.is_some());
            it.attention_unfused_on_metal += usize::from(fused_head.is_none());
        });
        // The softmax is as much work as a hundred more terms.
        tally::count_product(&scores, sizes.head + value_head + 100, 0);
        let backend = device::selected()?.backend;
        if Self::attention_stores_scores(sizes)? {
            guard::tensor(&scores, self.dtype())?;
        }
        // Padding gains CUDA nothing. The CPU pads like Metal, so that tests cover it.
        let padded_head = fused_head.filter(|_| backend != Backend::Cuda);

        let wide = kernel_dtype(self.dtype())?;
        let ready = |x: &Self| {
            let padding = padded_head.map_or(0, |head| head - x.shape()[3]);
            x.to_array(self.dtype())?.cast(wide)?.pad_axis(3, (0, padding), 0)
        };
        // Parts of one product are padded in one go.
        let [q, k, v] = match padded_head.is_some_and(|head| head != sizes.head) {
            true => Self::together([self, keys, values], 1, ready)?,
            false => [ready(self)?, ready(keys)?, ready(values)?],
        };
        // Metal's kernel for a few queries and many keys misreads one head that is stored sequence first.
        let q = if matches!(q.shape(), [(2..), 1, 2..=8, _]) { q.contiguous()? } else { q };
        let (mode, mask) = match mask {
            Mask::None => (c"", None),
            Mask::Causal => (c"causal", None),
            Mask::Additive(mask) => (c"array", Some(mask.to_mask_in(wide)?)),
        };
        // CUDA reads broadcast sinks as if they were packed.
        let sinks = sinks.map(|it| it.reshape(&self.shape()[1..2])?.cast(wide)?.contiguous()).transpose()?;
        let (mask, sinks) = (Self::raw_or_unset(mask.as_ref()), Self::raw_or_unset(sinks.as_ref()));
        build!([&q, &k, &v] mlx_fast_scaled_dot_product_attention(q.raw(), k.raw(), v.raw(), scale as f32, mode.as_ptr(), mask, sinks, false))?
            .narrow(3, 0, value_head)?
            .cast(self.dtype())
    }
}
