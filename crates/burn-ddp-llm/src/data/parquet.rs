//! Reads a Parquet file, a row at a time.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use minijinja::Value;
use parquet::basic::ConvertedType;
use parquet::column::reader::ColumnReader;
use parquet::errors::ParquetError;
use parquet::file::reader::{ChunkReader, FileReader, Length, SerializedFileReader};
use parquet::record::{Field, Row};
use parquet::schema::types::Type;

use super::json::MOST_RECORD_BYTES;
use crate::record::{Emit, FIELDS, FORMS, Item, Place, fields};

/// The rows that are decoded at a time.
const BATCH: usize = 16;
/// What a value takes in memory, besides its text.
const VALUE_BYTES: usize = 256;
/// Writers end a page at about 1 MiB, but look at its size only after a batch of rows.
const MOST_PAGE_BYTES: u64 = 256 << 20;
const MOST_PAGE_VALUES: u64 = 8 << 20;

/// `progress` gets the share of the rows that has been read.
pub fn read<'f>(contents: File, file: &'f Path, progress: &dyn Fn(f64), emit: Emit<'_, 'f>) -> Result<()> {
    let failed = || format!("could not read {} as Parquet", file.display());
    let reader = SerializedFileReader::new(BoundedPages(contents)).with_context(failed)?;
    let metadata = reader.metadata().file_metadata();
    let schema = metadata.schema();
    let mut columns = schema.get_fields().to_vec();
    let names = Vec::from_iter(schema.get_fields().iter().map(|column| column.name()));
    columns.retain(|column| FIELDS.contains(&column.name()));
    ensure!(!columns.is_empty(), "{} has the columns {names:?}, but a record needs {FORMS}", file.display());
    check_sizes(&reader, file)?;
    let wanted = Type::group_type_builder(schema.name()).with_fields(columns).build().with_context(failed)?;
    let rows = reader.get_row_iter(Some(wanted)).with_context(failed)?.with_batch_size(BATCH);
    for (row, number) in rows.zip(1..) {
        let place = Place::row(file, number);
        let row = row.with_context(|| format!("could not read {place}"))?;
        // The other columns are not decoded, and only their names are passed on.
        let others =
            names.iter().filter(|name| !FIELDS.contains(name)).map(|name| ((*name).into(), true.into()));
        emit(
            place,
            Item::Record(Value::from_pairs(fields(&object(&row, schema)).into_iter().chain(others))),
        )?;
        progress(number as f64 / metadata.num_rows() as f64);
    }
    Ok(())
}

/// Refuses a row that would be too large, before it is put together. Its texts may be one entry of a dictionary.
fn check_sizes(reader: &impl FileReader, file: &Path) -> Result<()> {
    let failed = || format!("could not read {} as Parquet", file.display());
    let too_large =
        |row| format!("{}: a record may have at most {} MiB", Place::row(file, row), MOST_RECORD_BYTES >> 20);
    let mut first = 1;
    for number in 0..reader.num_row_groups() {
        let group = reader.get_row_group(number).with_context(failed)?;
        let rows = group.metadata().num_rows().max(0) as usize;
        for (index, column) in group.metadata().columns().iter().enumerate() {
            if !FIELDS.contains(&column.column_path().parts()[0].as_str()) {
                continue;
            }
            let mean = column.num_values().max(0) as usize / rows.max(1);
            ensure!(mean <= MOST_RECORD_BYTES / VALUE_BYTES, too_large(first));
            let ColumnReader::ByteArrayColumnReader(mut texts) =
                group.get_column_reader(index).with_context(failed)?
            else {
                continue;
            };
            for row in first..first + rows {
                let (mut defined, mut repeated, mut values) = (Vec::new(), Vec::new(), Vec::new());
                let read = texts.read_records(1, Some(&mut defined), Some(&mut repeated), &mut values);
                let (.., count) =
                    read.with_context(|| format!("could not read {}", Place::row(file, row)))?;
                let bytes: usize = values.iter().map(|text| text.len()).sum();
                ensure!(bytes + count * VALUE_BYTES <= MOST_RECORD_BYTES, too_large(row));
            }
        }
        first += rows;
    }
    Ok(())
}

/// A file whose pages are refused if they would unpack to too much. The library has no such limit.
struct BoundedPages(File);

impl Length for BoundedPages {
    fn len(&self) -> u64 {
        self.0.len()
    }
}

impl ChunkReader for BoundedPages {
    type T = BufReader<File>;

    /// The library calls this for each page's header, and for the file's last eight bytes.
    fn get_read(&self, start: u64) -> Result<Self::T, ParquetError> {
        let mut reader = self.0.get_read(start)?;
        let start = reader.fill_buf()?;
        match page_size(start).filter(|_| start.len() > 8) {
            Some((bytes, values)) if bytes > MOST_PAGE_BYTES || values > MOST_PAGE_VALUES => {
                Err(ParquetError::General(format!(
                    "a page has {values} values in {} MiB, but a record may have at most {} MiB",
                    bytes >> 20,
                    MOST_RECORD_BYTES >> 20
                )))
            }
            _ => Ok(reader),
        }
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<bytes::Bytes, ParquetError> {
        self.0.get_bytes(start, length)
    }
}

/// The unpacked bytes and the number of values, from a page's header in Thrift's compact protocol.
///
/// The header has its kind, the unpacked size and further integers, and then a struct that starts with that number.
fn page_size(header: &[u8]) -> Option<(u64, u64)> {
    const INTEGER: u8 = 5;
    let mut bytes = header.iter().copied();
    let mut integers = Vec::new();
    let mut is_in_struct = false;
    while integers.len() < 6 {
        if bytes.next()? & 0xf != INTEGER {
            is_in_struct = true;
            continue;
        }
        let mut zigzag = 0;
        for shift in (0..35).step_by(7) {
            let byte = bytes.next()?;
            zigzag |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                break;
            }
        }
        if is_in_struct {
            return Some((*integers.get(1)?, zigzag / 2));
        }
        integers.push(zigzag / 2);
    }
    None
}

/// A column has the fields of all rows, so a row has nulls for those that it lacks.
fn object(row: &Row, schema: &Type) -> Value {
    let own =
        |name: &str| schema.get_fields().iter().find(|field| field.name() == name).map_or(schema, |own| own);
    let fields = row.get_column_iter().filter(|(_, field)| **field != Field::Null);
    Value::from_pairs(fields.map(|(name, field)| (name, value(field, own(name)))))
}

/// The last field within `schema`: a list's element, or a map's value.
fn inside(schema: &Type) -> &Type {
    if schema.is_group() { schema.get_fields().last().map_or(schema, |last| last) } else { schema }
}

fn value(field: &Field, schema: &Type) -> Value {
    let kind = schema.get_basic_info().converted_type();
    match field {
        // `datasets` keeps values of differing shapes, such as tools, in columns of the type JSON.
        Field::Str(text) if kind == ConvertedType::JSON => {
            serde_json::from_str(text).unwrap_or_else(|_| text.into())
        }
        Field::Str(text) => text.into(),
        Field::Group(row) if schema.is_group() => object(row, schema),
        Field::ListInternal(list) => {
            // Older writers have no group around a list's element.
            let repeated = if kind == ConvertedType::LIST { inside(schema) } else { schema };
            let is_wrapped =
                kind == ConvertedType::LIST && repeated.is_group() && repeated.get_fields().len() == 1;
            let element = if is_wrapped { inside(repeated) } else { repeated };
            list.elements().iter().map(|own| value(own, element)).collect()
        }
        Field::MapInternal(map) => {
            let entry =
                |(key, own): &(Field, Field)| (value(key, schema), value(own, inside(inside(schema))));
            Value::from_pairs(map.entries().iter().map(entry))
        }
        Field::Bytes(bytes) => {
            bytes.as_utf8().map_or_else(|_| Value::from_bytes(bytes.data().into()), Value::from)
        }
        // pandas writes a missing value so.
        Field::Double(number) if number.is_nan() => Value::from(()),
        // Numbers and booleans print as JSON has them.
        other => serde_json::from_str(&other.to_string()).unwrap_or_else(|_| other.to_string().into()),
    }
}
