//! The macros that wrap Burn's modules and configs, and the cast of a module's input.

use burn::nn::Linear;
use burn::tensor::Tensor;

/// `wrap!(burn::nn, Linear)` declares a module that wraps Burn's, with no level of its own in a parameter's path.
///
/// With `new(required fields) with(other fields) init(arguments)`, it also declares the config. That has Burn's fields,
/// so it can be written as a literal, and it takes its defaults from Burn.
macro_rules! wrap {
    ($($path:ident)::+, $name:ident) => {
        #[doc = concat!("[Burn's module](", $(stringify!($path), "::",)+ stringify!($name), "), on the fused layers.")]
        #[derive(Clone, derive_more::Debug, derive_more::Display, derive_more::From)]
        #[debug("{_0:?}")]
        pub struct $name($($path::)+$name);

        const _: () = {
            use burn::module::{self, Content, DisplaySettings, Module, ModuleDisplay, ModuleDisplayDefault};
            use burn::tensor::Device;
            use $($path::)+$name as Inner;

            impl From<$name> for Inner {
                fn from(module: $name) -> Self {
                    module.0
                }
            }

            impl std::ops::Deref for $name {
                type Target = Inner;

                fn deref(&self) -> &Inner {
                    &self.0
                }
            }

            impl std::ops::DerefMut for $name {
                fn deref_mut(&mut self) -> &mut Inner {
                    &mut self.0
                }
            }

            impl Module for $name {
                fn collect_devices(&self, devices: module::Devices) -> module::Devices {
                    self.0.collect_devices(devices)
                }

                fn fork(self, device: &Device) -> Self {
                    Self(self.0.fork(device))
                }

                fn to_device(self, device: &Device) -> Self {
                    Self(self.0.to_device(device))
                }

                fn train(self) -> Self {
                    Self(self.0.train())
                }

                fn valid(&self) -> Self {
                    Self(self.0.valid())
                }

                fn materialize(self) -> Self {
                    Self(self.0.materialize())
                }

                fn visit<V: module::ModuleVisitor>(&self, visitor: &mut V) {
                    self.0.visit(visitor);
                }

                fn map<M: module::ModuleMapper>(self, mapper: &mut M) -> Self {
                    Self(Module::map(self.0, mapper))
                }
            }

            impl ModuleDisplayDefault for $name {
                fn content(&self, content: Content) -> Option<Content> {
                    self.0.content(content)
                }

                fn num_params(&self) -> usize {
                    Module::num_params(&self.0)
                }
            }

            impl ModuleDisplay for $name {
                fn format(&self, settings: DisplaySettings) -> String {
                    self.0.format(settings)
                }
            }
        };
    };
    (
        $($path:ident)::+, $name:ident,
        new($($required:ident: $required_type:ty),*)
        with($($optional:ident: $optional_type:ty),*)
        init($($device:ident)?)
    ) => {
        wrap!($($path)::+, $name);
        pastey::paste! {
            #[doc = concat!("[Burn's config](", $(stringify!($path), "::",)+ stringify!($name), "Config), for [`", stringify!($name), "`].")]
            #[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
            #[allow(missing_docs, reason = "Burn's config describes each field")]
            pub struct [<$name Config>] {
                $(pub $required: $required_type,)*
                $(pub $optional: $optional_type,)*
            }

            #[allow(clippy::useless_conversion, reason = "a field may be another config")]
            const _: () = {
                use $($path::)+[<$name Config>] as Inner;

                impl From<Inner> for [<$name Config>] {
                    fn from(config: Inner) -> Self {
                        Self { $($required: config.$required,)* $($optional: config.$optional.into(),)* }
                    }
                }

                impl From<[<$name Config>]> for Inner {
                    fn from(config: [<$name Config>]) -> Self {
                        Self { $($required: config.$required,)* $($optional: config.$optional.into(),)* }
                    }
                }

                impl [<$name Config>] {
                    /// With Burn's defaults for the other fields.
                    #[allow(clippy::new_without_default, reason = "Burn's has none")]
                    pub fn new($($required: $required_type),*) -> Self {
                        Inner::new($($required),*).into()
                    }

                    $(
                        #[doc = concat!("Sets `", stringify!($optional), "`.")]
                        pub fn [<with_ $optional>](mut self, $optional: $optional_type) -> Self {
                            self.$optional = $optional;
                            self
                        }
                    )*

                    /// Makes the module, with the weights that Burn's config would give it.
                    pub fn init(&self $(, $device: &burn::tensor::Device)?) -> $name {
                        Inner::from(self.clone()).init($($device)?).into()
                    }
                }
            };

            as_config!([<$name Config>]);
        }
    };
}

/// Gives a wrapper its `forward` from one tensor to another: a function of `layers`, or a body.
macro_rules! forward {
    ($name:ident<const D>, $($rest:tt)*) => { forward!(@ $name [const D: usize] D, $($rest)*); };
    ($name:ident<$rank:literal>, $($rest:tt)*) => { forward!(@ $name [] $rank, $($rest)*); };
    (@ $name:ident [$($generic:tt)*] $rank:tt, |$module:pat_param, $input:ident| $body:expr) => {
        impl $name {
            /// As Burn's.
            #[track_caller]
            pub fn forward<$($generic)*>(&self, $input: Tensor<$rank>) -> Tensor<$rank> {
                let $module = &self.0;
                $body
            }
        }
    };
    (@ $name:ident $generics:tt $rank:tt, $function:path) => {
        forward!(@ $name $generics $rank, |module, input| $function(module, input));
    };
}

/// The two methods by which an input takes the masks of its `field`.
macro_rules! mask_setters {
    ($field:ident: $pad:ident, $attn:ident) => {
        /// `[batch, keys]`, which is true for padding.
        pub fn $pad(mut self, mask_pad: Tensor<2, Bool>) -> Self {
            self.$field.pad = Some(mask_pad);
            self
        }

        /// `[batch, queries, keys]`, which is true where a query does not see a key.
        pub fn $attn(mut self, mask_attn: Tensor<3, Bool>) -> Self {
            self.$field.attn = Some(mask_attn);
            self
        }
    };
}

macro_rules! as_config {
    ($name:ident) => {
        impl burn::config::Config for $name {}

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(&burn::config::config_to_json(self))
            }
        }
    };
}

/// Declares one of Burn's enums of configs again, so that its variants hold our configs.
macro_rules! wrap_choice {
    ($inner:ident as $name:ident: $($unit:ident),*; $($variant:ident($config:ty)),*) => {
        #[doc = concat!("Burn's `", stringify!($name), "`, of this module's configs.")]
        #[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
        #[allow(missing_docs, reason = "Burn's config describes each variant")]
        #[non_exhaustive]
        pub enum $name {
            $($unit,)*
            $($variant($config),)*
        }

        as_config!($name);

        $(impl From<$config> for $name {
            fn from(config: $config) -> Self {
                Self::$variant(config)
            }
        })*

        #[allow(clippy::useless_conversion, reason = "only some configs are wrapped")]
        impl From<$name> for $inner {
            fn from(config: $name) -> Self {
                match config {
                    $($name::$unit => Self::$unit,)*
                    $($name::$variant(config) => Self::$variant(config.into()),)*
                }
            }
        }

        #[allow(clippy::useless_conversion, reason = "only some configs are wrapped")]
        impl From<$inner> for $name {
            fn from(config: $inner) -> Self {
                match config {
                    $($inner::$unit => Self::$unit,)*
                    $($inner::$variant(config) => Self::$variant(config.into()),)*
                    other => panic!("burn-ddp does not know {other:?}, which a later Burn has added"),
                }
            }
        }
    };
}

/// Lets modules convert to the wrapper of an enum of them: first those that we wrap, and then Burn's own.
macro_rules! one_of {
    ($name:ident($inner:ident): $($ours:ident),*; $($burns:ty),*) => {
        $(impl From<$ours> for $name {
            fn from(module: $ours) -> Self {
                $inner::from(burn::nn::$ours::from(module)).into()
            }
        })*

        $(impl From<$burns> for $name {
            fn from(module: $burns) -> Self {
                $inner::from(module).into()
            }
        })*
    };
}

/// `input` in the dtype of `weight`.
pub(super) fn like<const D: usize, const W: usize>(weight: &Tensor<W>, input: Tensor<D>) -> Tensor<D> {
    let dtype = weight.dtype();
    // A quantized weight takes floats.
    if dtype == input.dtype() || !dtype.is_float() { input } else { input.cast(dtype) }
}

/// A frozen matrix may be stored in half precision in an f32 model, so an adapter or a bias has the last word.
pub(super) fn for_linear<const D: usize>(module: &Linear, input: Tensor<D>) -> Tensor<D> {
    match (crate::provided::parts(&module.weight).1, &module.bias) {
        (Some(adapter), _) => like(&adapter.a, input),
        (None, Some(bias)) => like(bias, input),
        (None, None) => like(&module.weight, input),
    }
}
