//! What all config structs share: `with_` setters, and JSON loading whose errors name the key.

/// `Ok` if `valid`, else a sentence that names the key and its value.
pub fn require(valid: bool, key: &str, value: impl std::fmt::Debug, need: &str) -> Result<(), String> {
    if valid { Ok(()) } else { Err(format!("`{key}` is {value:?}, but must be {need}")) }
}

/// Requires a finite number above zero.
pub fn require_positive(key: &str, value: f64) -> Result<(), String> {
    require(value.is_finite() && value > 0.0, key, value, "a finite number above 0")
}

/// Requires a finite number of at least zero.
pub fn require_not_negative(key: &str, value: f64) -> Result<(), String> {
    require(value.is_finite() && value >= 0.0, key, value, "a finite number of at least 0")
}

/// Parses and validates a config.
pub fn parse<C: serde::de::DeserializeOwned>(
    json: &[u8],
    validate: impl Fn(&C) -> Result<(), String>,
) -> Result<C, String> {
    let json = crate::text::decode(json).map_err(|error| error.to_string())?;
    let mut reader = serde_json::Deserializer::from_str(json);
    let config = serde_path_to_error::deserialize(&mut reader).map_err(|error| error.to_string())?;
    reader.end().map_err(|error| error.to_string())?;
    validate(&config)?;
    Ok(config)
}

/// Implements Burn's `Config` for a type with a `validate(&self) -> Result<(), String>` method.
#[macro_export]
macro_rules! json_config {
    ($config:ty) => {
        impl burn::config::Config for $config {
            fn load<P: AsRef<std::path::Path>>(file: P) -> Result<Self, burn::config::ConfigError> {
                let file = file.as_ref();
                let unreadable =
                    |error| burn::config::ConfigError::FileNotFound(format!("{}: {error}", file.display()));
                Self::load_binary(&std::fs::read(file).map_err(unreadable)?)
            }

            fn load_binary(json: &[u8]) -> Result<Self, burn::config::ConfigError> {
                $crate::parse(json, Self::validate).map_err(burn::config::ConfigError::InvalidFormat)
            }
        }
    };
}

/// Writes `with_` setters. A field may be the argument's type or an `Option` of it.
#[macro_export]
macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident($field:ident: $type:ty);)*) => {$(
        $(#[$doc])*
        #[must_use]
        pub fn $name(mut self, $field: $type) -> Self {
            self.$field = $field.into();
            self
        }
    )*};
}

/// Implements `FromStr` for enums, with the names that they have in JSON.
#[macro_export]
macro_rules! from_names {
    ($($type:ty),*) => {$(
        impl std::str::FromStr for $type {
            type Err = serde::de::value::Error;

            fn from_str(name: &str) -> Result<Self, Self::Err> {
                serde::Deserialize::deserialize(serde::de::IntoDeserializer::into_deserializer(name))
            }
        }
    )*};
}
