//! Activations.

pub use burn::nn::activation::*;
use burn::nn::activation::{Activation as Any, ActivationConfig as AnyConfig};
use burn::nn::{Initializer, LinearLayout};
use burn::tensor::{Device, Tensor};

use super::wrap::{for_linear, like};
use crate::activation::{any, plain};
use crate::cpu::activation::Plain;

wrap!(burn::nn, Gelu);
wrap!(burn::nn, LeakyRelu, new() with(negative_slope: f64) init());
wrap!(burn::nn, PRelu, new() with(num_parameters: usize, alpha: f64) init(device));
wrap!(burn::nn, SwiGlu, new(d_input: usize, d_output: usize)
    with(bias: bool, initializer: Initializer, layout: LinearLayout) init(device));
wrap!(burn::nn::activation, Activation);
wrap_choice!(AnyConfig as ActivationConfig:
    Identity, Gelu, GeluApproximate, Relu, Selu, Sigmoid, Tanh, HardSwish, Softsign;
    PRelu(PReluConfig), LeakyRelu(LeakyReluConfig), SwiGlu(SwiGluConfig), HardSigmoid(HardSigmoidConfig),
    Softplus(SoftplusConfig), Elu(EluConfig), Celu(CeluConfig), ThresholdedRelu(ThresholdedReluConfig),
    HardShrink(HardShrinkConfig), SoftShrink(SoftShrinkConfig), Shrink(ShrinkConfig));

forward!(Gelu<const D>, |module, input| any(&module.clone().into(), input));
forward!(LeakyRelu<const D>, |module, input| any(&module.clone().into(), input));
forward!(SwiGlu<const D>, |module, input| crate::swiglu(module, for_linear(&module.linear_inner, input)));
forward!(PRelu<const D>, |module, input| module.forward(like(&module.alpha, input)));
forward!(Activation<const D>, |module, input| match module {
    Any::SwiGlu(gated) => any(module, for_linear(&gated.linear_inner, input)),
    Any::PRelu(curve) => any(module, like(&curve.alpha, input)),
    _ => any(module, input),
});

one_of!(Activation(Any): Gelu, LeakyRelu, PRelu, SwiGlu, Sigmoid, Tanh;
    Relu, Selu, HardSigmoid, HardSwish, Softplus, Softsign, Elu, Celu, ThresholdedRelu, HardShrink, SoftShrink,
    Shrink);

impl Gelu {
    /// The exact form.
    pub fn new() -> Self {
        burn::nn::Gelu::new().into()
    }

    /// The form with tanh.
    pub fn new_approximate() -> Self {
        burn::nn::Gelu::new_approximate().into()
    }
}

impl Default for Gelu {
    fn default() -> Self {
        Self::new()
    }
}

impl ActivationConfig {
    /// As Burn's.
    pub fn init(&self, device: &Device) -> Activation {
        AnyConfig::from(self.clone()).init(device).into()
    }
}

/// Burn's are unit structs, which a model may name as values. So these are too, and wrap nothing.
macro_rules! units {
    ($($name:ident: $function:expr),*) => {$(
        #[doc = concat!("[Burn's module](burn::nn::activation::", stringify!($name), "), on the fused layers.")]
        #[derive(burn::module::Module, Debug, Default)]
        pub struct $name;

        impl $name {
            /// It has no settings.
            pub fn new() -> Self {
                Self
            }

            /// As Burn's.
            pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
                $function(input)
            }
        }

        impl From<$name> for burn::nn::activation::$name {
            fn from(_: $name) -> Self {
                Self
            }
        }

        impl From<burn::nn::activation::$name> for $name {
            fn from(_: burn::nn::activation::$name) -> Self {
                Self
            }
        }
    )*};
}

units!(
    SiLU: crate::silu,
    Sigmoid: |input| plain(Plain::Sigmoid, input),
    Tanh: |input| plain(Plain::Tanh, input),
    Relu6: |input| plain(Plain::Relu6, input)
);
