//! Text from outside, made safe for a terminal, a log line or a status message.

use std::{error::Error, fmt::Display};

fn is_control(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn escaped(text: &str, escape: impl Fn(char) -> Option<String>) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        match escape(character) {
            Some(spelling) => safe.push_str(&spelling),
            None => safe.push(character),
        }
    }
    safe
}

/// Spells out control and direction-changing characters, so that text stays on its line and shows as it is.
pub fn printable(text: &str) -> String {
    escaped(text, |character| is_control(character).then(|| character.escape_default().to_string()))
}

/// The same JSON, with those characters escaped in its strings.
pub fn printable_json(json: &str) -> String {
    escaped(json, |character| {
        (character != '\n' && is_control(character)).then(|| format!("\\u{:04x}", character as u32))
    })
}

/// Printable text, cut after about `limit` bytes.
pub fn excerpt(text: &str, limit: usize) -> String {
    let mut safe = printable(&text[..text.floor_char_boundary(limit + 4)]);
    if safe.len() > limit {
        safe.truncate(safe.floor_char_boundary(limit));
        safe.push_str("...");
    }
    safe
}

pub fn joined<T: Display>(items: impl IntoIterator<Item = T>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The first few items, and how many more there are.
pub fn some_of<T: Display>(items: &[T]) -> String {
    const SHOWN: usize = 10;
    let shown = joined(items.iter().take(SHOWN), ", ");
    match items.len().saturating_sub(SHOWN) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

/// Checks a name that a user typed, since it goes into a URL's path.
pub fn object_name(text: &str) -> Result<String, &'static str> {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-' || c == '.';
    let is_name =
        text.starts_with(|c: char| c.is_ascii_alphanumeric()) && text.len() <= 253 && text.chars().all(is_allowed);
    is_name.then(|| text.to_owned()).ok_or("expected a Kubernetes name: lower-case letters, digits, '-' and '.'")
}

/// An error and what caused it, outermost first. An `io::Error` leaves its payload out of `source`.
pub fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| {
        match error.downcast_ref::<std::io::Error>().and_then(std::io::Error::get_ref) {
            Some(payload) => Some(payload),
            None => error.source(),
        }
    })
}

/// The innermost cause, which names the fault where the outer ones name layers of libraries.
pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    excerpt(&causes(error).last().unwrap_or(error).to_string(), 300)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_codes_are_spelled_out() {
        assert_eq!(printable("é\u{1b}[2J\n\u{9b}\u{202e}"), r"é\u{1b}[2J\n\u{9b}\u{202e}");
    }

    #[test]
    fn an_excerpt_ends_between_characters() {
        assert_eq!(excerpt("ééé", 3), "é...");
        assert_eq!(excerpt("ééé", 6), "ééé");
    }

    #[test]
    fn a_long_list_is_counted() {
        assert_eq!(some_of(&(0..12).collect::<Vec<_>>()), "0, 1, 2, 3, 4, 5, 6, 7, 8, 9 and 2 more");
    }
}
