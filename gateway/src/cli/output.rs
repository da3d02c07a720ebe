//! Printing for people. Control characters in what others wrote never reach the terminal.

use std::{
    borrow::Cow,
    io::{IsTerminal, Write},
    sync::LazyLock,
};

use anyhow::Result;
use comfy_table::{Table, presets::NOTHING};
use postern_proto::one_line;
use serde_json::Value;

const CELL_BYTES_MAX: usize = 100;

/// A heading, and the JSON pointers of which the first that leads to something fills the cell.
pub type Column = (&'static str, &'static str);

pub fn raw(bytes: &[u8]) -> Result<()> {
    let mut out = std::io::stdout().lock();
    Ok(out.write_all(bytes).and_then(|()| out.flush())?)
}

pub fn line(text: &str) -> Result<()> {
    raw(format!("{}\n", one_line(text, usize::MAX)).as_bytes())
}

pub fn text(name: &str, value: &Value) -> String {
    match value {
        Value::Null if ["ttl", "delete_after_idle", "/expires_at"].contains(&name) => "never".into(),
        Value::Null => "-".into(),
        Value::Number(bytes) if name == "max_bytes" => postern_proto::Size(bytes.as_u64().unwrap_or(0)).to_string(),
        Value::String(text) => text.clone(),
        Value::Number(seconds) if name.ends_with("oldest_age") => age(seconds.as_f64().unwrap_or(0.0) as u64),
        Value::Array(items) if items.is_empty() => "-".into(),
        Value::Array(items) => items.iter().map(|item| text("", item)).collect::<Vec<_>>().join(" "),
        Value::Object(fields) => {
            fields.iter().map(|(name, value)| format!("{name}={}", text(name, value))).collect::<Vec<_>>().join(" ")
        }
        other => other.to_string(),
    }
}

fn age(seconds: u64) -> String {
    let (scale, unit) =
        [(86_400, "d"), (3600, "h"), (60, "m")].into_iter().find(|(scale, _)| seconds >= 2 * scale).unwrap_or((1, "s"));
    format!("{}{unit}", seconds / scale)
}

fn print(rows: impl Iterator<Item = Vec<String>>) -> Result<()> {
    let mut table = Table::new();
    table.load_preset(NOTHING).add_rows(rows);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    raw(format!("{}\n", table.trim_fmt()).as_bytes())
}

/// `if_none` says what to do about an empty list.
pub fn table(rows: &Value, columns: &[Column], if_none: &str) -> Result<()> {
    let Some(rows) = rows.as_array().filter(|rows| !rows.is_empty()) else { return line(if_none) };
    let cell = |row: &Value, pointers: &str| {
        let value = pointers.split(' ').find_map(|pointer| row.pointer(pointer)).unwrap_or(&Value::Null);
        one_line(&text(pointers, value), CELL_BYTES_MAX)
    };
    let rows = rows.iter().map(|row| columns.iter().map(|(_, pointers)| cell(row, pointers)).collect());
    print([columns.iter().map(|(heading, _)| heading.to_string()).collect()].into_iter().chain(rows))
}

pub fn fields(object: &Value) -> Result<()> {
    print(
        object
            .as_object()
            .into_iter()
            .flatten()
            .map(|(name, value)| vec![name.clone(), one_line(&text(name, value), 2048)]),
    )
}

/// A body as it is for a pipe or a file, and made harmless for a terminal.
pub fn for_stdout(body: &[u8]) -> Cow<'_, [u8]> {
    static IS_TERMINAL: LazyLock<bool> = LazyLock::new(|| std::io::stdout().is_terminal());
    if !*IS_TERMINAL {
        return body.into();
    }
    let lines: Vec<String> = String::from_utf8_lossy(body).split('\n').map(|line| one_line(line, usize::MAX)).collect();
    lines.join("\n").into_bytes().into()
}
