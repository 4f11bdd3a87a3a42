//! The operations that have no weights: sums, products, activations, RoPE and attention.

use lorakiln_shaders::attention::Attention;
use lorakiln_shaders::plain::{Operation, each};
use lorakiln_shaders::pointwise::{self, Activation, Gate};
use lorakiln_shaders::scaling::Pairing;
use lorakiln_shaders::{DType, Tensor, scaling};

use super::Declared;
use crate::autograd::{Pass, Var};

impl Pass<'_> {
    pub fn add(&self, x: Var, y: Var) -> Var {
        let either = self.bands(&x, 0).or(self.bands(&y, 0)).is_some();
        let elements = if either { x.shape().iter().product() } else { 0 };
        if let (Some(x), Some(y)) = (self.bands(&x, elements), self.bands(&y, elements)) {
            let shape = x.shape;
            return x
                .derive(shape, move |x, rows| pointwise::add(&x.rows(rows.clone()), &y.rows(rows)))
                .into();
        }
        let (x, x_node) = x.into_parts();
        let (y, y_node) = y.into_parts();
        self.result(pointwise::add(&x, &y), x_node.or(y_node).is_some(), move |grad, backward| {
            backward.add(x_node, || grad.clone());
            backward.add(y_node, || grad);
        })
    }

    pub fn add_any(&self, x: Var, y: Option<Var>) -> Var {
        match y {
            Some(y) => self.add(x, y),
            None => x,
        }
    }

    /// Adds each row of `shift`, [B, C], to every pixel of one picture of `x`.
    pub fn shift(&self, x: Var, shift: Var) -> Var {
        let (x, node) = x.into_parts();
        let (shift, shift_node) = shift.into_parts();
        let shape = shift.shape().to_vec();
        let out = pointwise::add(&x, &shift);
        self.result(out, node.or(shift_node).is_some(), move |grad, backward| {
            backward.add(shift_node, || sum_broadcast(&grad, None, &shape, grad.dtype()));
            backward.add(node, || grad);
        })
    }

    pub fn activate(&self, activation: Activation, x: Var) -> Var {
        if let Some(bands) = self.bands(&x, 0) {
            let channels = bands.shape[3];
            return bands.map(channels, move |x| pointwise::activate(activation, &x, None)).into();
        }
        let (x, node) = x.into_parts();
        let out = pointwise::activate(activation, &x, None);
        self.result(out, node.is_some(), move |grad, backward| {
            backward.add(node, || pointwise::activate(activation, &x, Some(&grad)));
        })
    }

    /// The first half of the channels times the GELU of the second.
    pub fn geglu(&self, x: Var) -> Var {
        let (x, node) = x.into_parts();
        self.result(pointwise::geglu(&x, None), node.is_some(), move |grad, backward| {
            backward.add(node, || pointwise::geglu(&x, Some(&grad)));
        })
    }

    /// The SiLU of the first half of the channels times the second.
    pub fn swiglu(&self, x: Var) -> Var {
        let (x, node) = x.into_parts();
        self.result(pointwise::swiglu(&x, None), node.is_some(), move |grad, backward| {
            backward.add(node, || pointwise::swiglu(&x, Some(&grad)));
        })
    }

    /// `factor * activation(gate) * value`, computed in f32. Both have one shape and one type.
    pub fn gate(&self, activation: Activation, gate: Var, value: Var, factor: f32) -> Var {
        let (gates, gate_node) = gate.into_parts();
        let (values, value_node) = value.into_parts();
        let gate = Gate { activation, gates, values, factor };
        self.result(gate.forward(), gate_node.or(value_node).is_some(), move |grad, backward| {
            let [of_gates, of_values] = gate.backward(&grad);
            drop((gate, grad));
            backward.add(gate_node, || of_gates);
            backward.add(value_node, || of_values);
        })
    }

    /// `1 + x`
    pub fn one_plus(&self, x: Var) -> Var {
        let (x, node) = x.into_parts();
        self.result(pointwise::offset(&x, 1.0), node.is_some(), move |grad, backward| {
            backward.add(node, || grad);
        })
    }

    /// `factor * x`
    pub fn scale(&self, factor: f32, x: Var) -> Var {
        let (x, node) = x.into_parts();
        let out = pointwise::convert(factor, &x, x.dtype());
        self.result(out, node.is_some(), move |grad, backward| {
            backward.add(node, || pointwise::convert(factor, &grad, grad.dtype()));
        })
    }

    /// `x * y`, in `x`'s type. `y` has `x`'s shape, or one row for each of its pictures.
    pub fn multiply(&self, x: Var, y: Var) -> Var {
        let (x, x_node) = x.into_parts();
        let (y, y_node) = y.into_parts();
        let out = scaling::multiply(&x, &y, x.dtype());
        let dtype = x.dtype();
        let x = y_node.map(|_| x);
        self.result(out, x_node.or(y_node).is_some(), move |grad, backward| {
            backward.add(y_node, || sum_broadcast(&grad, x.as_ref(), y.shape(), y.dtype()));
            drop(x);
            backward.add(x_node, || scaling::multiply(&grad, &y, dtype));
        })
    }

    /// The rotary position embedding (RoPE): see [`scaling::rotate`].
    pub fn rotate(&self, x: Var, rope: Var, pairing: Pairing) -> Var {
        let (x, node) = x.into_parts();
        let (rope, _) = rope.into_parts();
        let out = scaling::rotate(&x, &rope, pairing, false);
        self.result(out, node.is_some(), move |grad, backward| {
            backward.add(node, || scaling::rotate(&grad, &rope, pairing, true));
        })
    }

    /// Tiled attention over queries, keys and values, each [B, …, H × D]. `bias` is constant.
    /// `heads` counts those of the queries. Keys and values may have fewer, each for a group.
    pub fn attend(&self, qkv: [Var; 3], heads: usize, causal: bool, bias: Option<Var>) -> Var {
        let bias = bias.map(|bias| bias.into_parts().0);
        if self.bound.device.is_on_burn() {
            return self.attend_on_burn(qkv, heads, causal, bias);
        }
        let [(q, q_node), (k, k_node), (v, v_node)] = qkv.map(Var::into_parts);
        let attention = Attention { q, k, v, heads, causal, bias };
        let attended = attention.forward();
        let tracked = q_node.or(k_node).or(v_node).is_some();
        self.result(attended.out.clone(), tracked, move |grad, backward| {
            let gradients = attention.backward(&attended, &grad);
            for (node, gradient) in [q_node, k_node, v_node].into_iter().zip(gradients) {
                backward.add(node, || gradient);
            }
        })
    }

    /// The same as a node of Burn's graph, through the backend extension.
    fn attend_on_burn(
        &self,
        qkv: [Var; 3],
        heads: usize,
        causal: bool,
        bias: Option<Tensor>,
    ) -> Var {
        let [q, k, v] = qkv.clone().map(|x| x.into_parts().0);
        let (shape, dtype) = (q.shape().to_vec(), q.dtype());
        let allowance = Attention { q, k, v, heads, causal, bias: bias.clone() }.allowance();
        let declared = Declared { name: "attention", shape, dtype, allowance };
        let operation = Operation::attention(heads, causal, bias);
        self.plain::<3>(qkv.into(), declared, move |kernels, qkv| {
            kernels.apply(operation.clone(), each::<3, 3>(qkv))
        })
    }
}

/// The gradient of a value of `shape` that was broadcast: `grad`, or `grad * x`, summed over rows.
pub fn sum_broadcast(grad: &Tensor, x: Option<&Tensor>, shape: &[usize], dtype: DType) -> Tensor {
    let groups = shape.iter().product::<usize>() / grad.width();
    pointwise::convert(1.0, &scaling::sum_rows(grad, x, groups), dtype).reshape(shape)
}
