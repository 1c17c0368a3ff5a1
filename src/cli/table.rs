//! Columns for a terminal.

use std::io::{self, Write};

use unicode_width::UnicodeWidthStr;

use crate::text::{joined, printable};

/// The cells must be printable.
pub fn line(cells: &[String], widths: &[usize]) -> String {
    let padded = |(cell, width): (&String, &usize)| cell.clone() + &" ".repeat(width.saturating_sub(cell.width()));
    joined(cells.iter().zip(widths).map(padded), "  ").trim_end().to_owned()
}

pub fn print<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> io::Result<()> {
    let rows: Vec<_> = rows.into_iter().map(|row| row.map(|cell| printable(&cell))).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].width()).fold(0, usize::max));
    let mut out = io::BufWriter::new(io::stdout());
    rows.iter().try_for_each(|row| writeln!(out, "{}", line(row, &widths)))?;
    out.flush()
}
