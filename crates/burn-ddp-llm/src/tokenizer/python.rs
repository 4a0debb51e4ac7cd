//! Writes values as Python does, which is what a model's chat template was made with.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, Value};

use crate::record::MOST_CHAT_BYTES;

/// Deeper than any record can be, so only a value that contains itself reaches it.
const DEEPEST: usize = 130;

pub fn failure(reason: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason.to_string())
}

pub fn too_large() -> Error {
    failure(format!("a rendered chat may have at most {} MiB", MOST_CHAT_BYTES >> 20))
}

/// Python's `repr`, if `value` is a finite float.
pub fn float(value: &Value) -> Option<String> {
    let is_float = value.is_number() && !value.is_integer();
    let number = f64::try_from(value.clone()).ok().filter(|number| is_float && number.is_finite())?;
    // Rust's `Debug` turns to exponents at the same sizes, but writes them with no sign or padding.
    let text = format!("{number:?}");
    Some(match text.split_once('e') {
        Some((digits, exponent)) => format!("{digits}e{:+03}", exponent.parse::<i32>().ok()?),
        None => text,
    })
}

/// Python's `json.dumps`, which `transformers` puts in the place of Jinja's filter. It escapes nothing for HTML.
pub fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent: Option<usize> = options.get("indent")?;
    let separators: Option<Vec<String>> = options.get("separators")?;
    let mut writer = JsonWriter {
        separators: match separators.as_deref() {
            Some([item, key]) => [item.clone(), key.clone()],
            _ => [if indent.is_some() { "," } else { ", " }.into(), ": ".into()],
        },
        sorts_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
        is_ascii: options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false),
        indent,
        text: String::new(),
    };
    options.assert_all_used()?;
    writer.write(value, 0)?;
    Ok(writer.text)
}

/// `json.dumps` with its defaults.
pub fn dumps(value: &Value) -> Result<String, Error> {
    to_json(value, Kwargs::from_iter::<[(&str, Value); 0]>([]))
}

struct JsonWriter {
    indent: Option<usize>,
    /// The separators after an item, and after a key.
    separators: [String; 2],
    sorts_keys: bool,
    is_ascii: bool,
    text: String,
}

impl JsonWriter {
    fn write(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > DEEPEST {
            return Err(failure("`tojson` was given a value that contains itself"));
        }
        if self.text.len() + self.indent.unwrap_or(0).saturating_mul(depth + 1) > MOST_CHAT_BYTES {
            return Err(too_large());
        }
        let is_map = value.kind() == ValueKind::Map;
        if !is_map && !matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable) {
            return self.write_scalar(value);
        }
        let mut items = Vec::from_iter(value.try_iter()?.take(MOST_CHAT_BYTES));
        if is_map && self.sorts_keys {
            items.sort();
        }
        self.text.push(if is_map { '{' } else { '[' });
        for (number, item) in items.iter().enumerate() {
            if number > 0 {
                self.text += &self.separators[0];
            }
            self.start_line(depth + 1);
            if is_map {
                self.write_scalar(&item.to_string().into())?;
                self.text += &self.separators[1];
                self.write(&value.get_item(item)?, depth + 1)?;
            } else {
                self.write(item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.start_line(depth);
        }
        self.text.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn start_line(&mut self, depth: usize) {
        self.text.extend(self.indent.map(|indent| format!("\n{}", " ".repeat(indent * depth))));
    }

    fn write_scalar(&mut self, value: &Value) -> Result<(), Error> {
        let text = float(value).map_or_else(|| serde_json::to_string(value).map_err(failure), Ok)?;
        for sign in text.chars() {
            if self.is_ascii && !sign.is_ascii() {
                self.text.extend(sign.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
            } else {
                self.text.push(sign);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn floats_are_written_as_python_writes_them() {
        let numbers = Value::from(vec![1e-5, 0.0001, 2.0, -1.5e16, 1e15, 1.25e-100]);
        assert_eq!(dumps(&numbers).unwrap(), "[1e-05, 0.0001, 2.0, -1.5e+16, 1000000000000000.0, 1.25e-100]");
    }
}
