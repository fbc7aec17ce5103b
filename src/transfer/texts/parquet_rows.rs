//! The rows of a Parquet file as records.

use std::fs::File;
use std::sync::Arc;

use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use parquet::schema::types::Type;

use crate::engine::base::names::excerpt;
use crate::engine::data_set::{self, Json, Problem, Sink};

fn object<'r>(members: impl Iterator<Item = (&'r String, &'r Field)>) -> Json {
    Json::Object(members.map(|(name, field)| (name.clone(), json(field))).collect())
}

fn json(field: &Field) -> Json {
    match field {
        Field::Str(text) => Json::Text(text.clone()),
        // Some writers leave a column of text without its annotation.
        Field::Bytes(bytes) => bytes.as_utf8().map_or(Json::NULL, Json::from),
        // Arrow gives each struct of a column the members of all the others, as nulls.
        Field::Group(row) => object(row.get_column_iter().filter(|(_, it)| **it != Field::Null)),
        Field::ListInternal(list) => Json::List(list.elements().iter().map(json).collect()),
        Field::MapInternal(map) => {
            let entry =
                |(key, value): &(Field, Field)| Some((json(key).text()?.to_owned(), json(value)));
            Json::Object(map.entries().iter().filter_map(entry).collect())
        }
        other => Json::Other(other.to_json_value()),
    }
}

/// Reads only the columns that a record may need, since others may hold pictures.
pub fn read(file: File, sink: &mut Sink<'_>) -> Result<(), Problem> {
    let unreadable =
        |error: ParquetError| format!("it begins as Parquet, but: {}", excerpt(&error.to_string()));
    let reader = SerializedFileReader::new(file).map_err(unreadable)?;
    let schema = reader.metadata().file_metadata().schema();
    let (wanted, others): (Vec<_>, Vec<_>) = schema
        .get_fields()
        .iter()
        .map(Arc::clone)
        .partition(|column| data_set::is_column(column.name()));
    if wanted.is_empty() {
        // The sink refuses this record, and names the columns.
        return sink(&|| {
            Ok(Json::Object(others.iter().map(|it| (it.name().to_owned(), Json::NULL)).collect()))
        });
    }
    let columns = Type::group_type_builder(schema.name()).with_fields(wanted).build();
    let rows = reader.get_row_iter(Some(columns.map_err(unreadable)?)).map_err(unreadable)?;
    for row in rows.with_batch_size(16) {
        let row = row.map_err(unreadable)?;
        sink(&|| Ok(object(row.get_column_iter())))?;
    }
    Ok(())
}
