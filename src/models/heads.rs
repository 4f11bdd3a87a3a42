//! Queries, keys and values, with an RMS norm on each head of the first two (Henry et al., 2020).

use lorakiln_shaders::scaling::Pairing;

use crate::autograd::{Pass, Scope, Var};
use crate::nn::{Linear, Norm};

/// Declares a linear layer, with a bias or without.
pub type NewLinear = fn(Scope, usize, usize) -> Linear;

/// An attention's heads. With fewer for the keys it is grouped-query attention (Ainslie et al., 2023).
#[derive(Clone, Copy, Debug)]
pub struct Heads {
    pub queries: usize,
    pub keys: usize,
    pub size: usize,
}

impl Heads {
    /// As many for the keys as for the queries.
    pub const fn new(count: usize, size: usize) -> Self {
        Self { queries: count, keys: count, size }
    }

    /// Those of layers with so many outputs for the queries and for the keys.
    pub fn of_widths([queries, keys]: [usize; 2], size: usize) -> Option<Self> {
        Some(Self { queries: queries.checked_div(size)?, keys: keys / size, size })
    }

    /// The channels of all the queries' heads.
    pub fn width(self) -> usize {
        self.queries * self.size
    }

    pub fn are_sound(self) -> bool {
        self.width() > 0 && self.queries.is_multiple_of(self.keys)
    }
}

#[derive(Clone, Copy)]
pub struct Projections {
    qkv: [Linear; 3],
    norms: Option<[Norm; 2]>,
    heads: Heads,
}

impl Projections {
    /// The layers of these `names`. Queries come from the first of `inputs` channels, and keys and
    /// values from the second.
    pub fn new(
        w: &Scope,
        names: [&str; 3],
        inputs: [usize; 2],
        heads: Heads,
        linear: NewLinear,
    ) -> Self {
        let [q, k, v] = names;
        let q = linear(w.at(q), inputs[0], heads.width());
        let [k, v] = [k, v].map(|name| linear(w.at(name), inputs[1], heads.keys * heads.size));
        Self { qkv: [q, k, v], norms: None, heads }
    }

    /// With the norms of these `names`, which `norm` declares for a head's channels.
    pub fn normed(self, w: &Scope, names: [&str; 2], norm: impl Fn(Scope, usize) -> Norm) -> Self {
        Self { norms: Some(names.map(|name| norm(w.at(name), self.heads.size))), ..self }
    }

    pub fn heads(self) -> usize {
        self.heads.queries
    }

    /// All three from `x`, which is [B, L, C].
    pub fn forward(self, pass: &Pass, x: Var) -> [Var; 3] {
        if self.heads.keys != self.heads.queries {
            return self.across(pass, x.clone(), x);
        }
        let qkv = Linear::each(self.qkv, pass, x);
        self.normalize(pass, qkv)
    }

    /// Queries from `x`, and keys and values from `context`.
    pub fn across(self, pass: &Pass, x: Var, context: Var) -> [Var; 3] {
        let [to_q, to_k, to_v] = self.qkv;
        let q = to_q.forward(pass, x);
        let [k, v] = Linear::each([to_k, to_v], pass, context);
        self.normalize(pass, [q, k, v])
    }

    fn normalize(self, pass: &Pass, qkv: [Var; 3]) -> [Var; 3] {
        match self.norms {
            Some(norms) => pass.normalize_heads(qkv, norms, self.heads.size),
            None => qkv,
        }
    }
}

impl Pass<'_> {
    /// `qkv` with each head of the queries and the keys, of `size` channels, through their norms.
    pub fn normalize_heads(&self, [q, k, v]: [Var; 3], norms: [Norm; 2], size: usize) -> [Var; 3] {
        let each_head = |norm: Norm, x: Var| {
            let shape = x.shape().to_vec();
            let x = self.reshape(x, &[shape.iter().product::<usize>() / size, size]); // [B × L × H, D]
            let x = norm.forward(self, x);
            self.reshape(x, &shape) // [B, L, C]
        };
        let q = each_head(norms[0], q);
        let k = each_head(norms[1], k);
        [q, k, v]
    }

    /// `qkv` with RoPE applied to the queries and the keys.
    pub fn rotate_heads(&self, [q, k, v]: [Var; 3], rope: Var, pairing: Pairing) -> [Var; 3] {
        let q = self.rotate(q, rope.clone(), pairing);
        let k = self.rotate(k, rope, pairing);
        [q, k, v]
    }
}
