//! A Burn module's parameters as a stage's weights.

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param};
use burn::tensor::Tensor;

use crate::autograd::{Form, Scope};

/// Declares each of the module's parameters, under the names of its fields.
pub fn declare(module: &impl Module, scope: &Scope) -> Vec<usize> {
    let mut declarer = Declarer { scope, path: Vec::new(), numbers: Vec::new() };
    module.visit(&mut declarer);
    declarer.numbers
}

/// The module with `weights` for its parameters, in the order in which they were declared.
pub fn bind<M: Module>(module: &M, weights: Vec<Tensor<4>>) -> M {
    module.clone().map(&mut Binder(weights.into_iter()))
}

struct Declarer<'a> {
    scope: &'a Scope<'a>,
    path: Vec<String>,
    numbers: Vec<usize>,
}

impl ModuleVisitor for Declarer<'_> {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.push(name.into());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let form = match param.dims()[..] {
            [1, 9, outputs, inputs] => Form::Kernel { outputs, inputs },
            ref dims => Form::Vector(dims.iter().product()),
        };
        self.numbers.push(self.scope.declare(&self.path.join("."), form));
    }
}

struct Binder(std::vec::IntoIter<Tensor<4>>);

impl ModuleMapper for Binder {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let weight = self.0.next().expect("each parameter has its weight");
        Param::initialized(param.id, weight.reshape(param.dims()))
    }
}
