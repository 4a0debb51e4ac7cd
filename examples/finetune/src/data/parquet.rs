//! Reads a Parquet file, a row at a time.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use minijinja::Value;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::{Field, Row};
use parquet::schema::types::Type;

use super::example::{self, Emit, FIELDS, FORMS, Place};

/// The rows that are decoded at a time.
const BATCH: usize = 64;

/// `progress` gets the share of the rows that has been read.
pub fn read<'f>(contents: File, file: &'f Path, progress: &dyn Fn(f64), emit: Emit<'_, 'f>) -> Result<()> {
    let failed = || format!("could not read {} as Parquet", file.display());
    let reader = SerializedFileReader::new(contents).with_context(failed)?;
    let metadata = reader.metadata().file_metadata();
    let schema = metadata.schema();
    let mut columns = schema.get_fields().to_vec();
    let names = Vec::from_iter(schema.get_fields().iter().map(|column| column.name()));
    columns.retain(|column| FIELDS.contains(&column.name()));
    ensure!(!columns.is_empty(), "{} has the columns {names:?}, but a record needs {FORMS}", file.display());
    let wanted = Type::group_type_builder(schema.name()).with_fields(columns).build().with_context(failed)?;
    let rows = reader.get_row_iter(Some(wanted)).with_context(failed)?.with_batch_size(BATCH);
    for (row, number) in rows.zip(1..) {
        let place = Place::row(file, number);
        let row = row.with_context(|| format!("could not read {place}"))?;
        example::emit_record(&object(&row), place, emit)?;
        progress(number as f64 / metadata.num_rows() as f64);
    }
    Ok(())
}

/// A column has the fields of all rows, so a row has nulls for those that it lacks.
fn object(row: &Row) -> Value {
    let fields = row.get_column_iter().filter(|(_, field)| **field != Field::Null);
    Value::from_pairs(fields.map(|(name, field)| (name, value(field))))
}

fn value(field: &Field) -> Value {
    match field {
        Field::Str(text) => text.into(),
        Field::Group(row) => object(row),
        Field::ListInternal(list) => list.elements().iter().map(value).collect(),
        Field::MapInternal(map) => {
            Value::from_pairs(map.entries().iter().map(|(key, own)| (value(key), value(own))))
        }
        // Numbers and booleans print as JSON has them.
        other => serde_json::from_str(&other.to_string()).unwrap_or_else(|_| other.to_string().into()),
    }
}
