//! Turns YAML or JSON into objects, in memory that is bounded by what is kept of them.
//!
//! The parser's own `Value` would hold all of an export's status, and its own merging copies a map once for each merge
//! key around it. So the values are built here.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor},
};
use serde_json::{Map, Value};
use serde_saphyr::{DuplicateKeyPolicy, MergeKeyPolicy, Options, Spanned, UserMessageFormatter};

use crate::text::{excerpt, joined};

/// Of all the input together, both as it is read and once its aliases are expanded.
pub const MOST_BYTES: usize = 8 << 20;
const MOST_DEPTH: usize = 64;
/// For each object, without what is dropped.
const MOST_NODES: usize = 250_000;
/// For each document.
const MOST_NODES_FROM_ALIASES: usize = 50_000;
/// What the smallest node takes in JSON, with its comma. So `MOST_BYTES` also bounds aliases of empty nodes.
const LEAST_NODE_BYTES: usize = 2;
const MERGE_KEY: &str = "<<";

pub struct Document {
    /// The document itself, or a List's items. Each is JSON, with the line where it starts.
    pub objects: Vec<(u64, String)>,
    /// With its aliases expanded, and with what was dropped.
    pub bytes: usize,
}

/// Calls `take` with each document. Returns the first syntax error, as `:LINE: CAUSE`.
pub fn read(bytes: &[u8], mut take: impl FnMut(Document) -> anyhow::Result<()>) -> anyhow::Result<Option<String>> {
    let (mut first_pass, mut second_pass) = (bytes, bytes);
    let mut as_objects = serde_saphyr::read_with_options::<_, Object>(&mut second_pass, options());
    let mut skipped = 0;
    for document in serde_saphyr::read_with_options::<_, Spanned<TopLevel>>(&mut first_pass, options()) {
        let (line, TopLevel(value, tally)) = match document {
            Ok(document) => (document.referenced.line(), document.value),
            Err(error) => return Ok(Some(syntax_fault(&error, bytes))),
        };
        let is_list = value["kind"].as_str().is_some_and(|kind| kind.ends_with("List"));
        skipped += 1;
        let objects = match value["items"] {
            Value::Array(_) if is_list => tally.items,
            // The kind can follow the items, so only now is it known that they are an ordinary field.
            Value::Array(_) => match as_objects.nth(std::mem::take(&mut skipped) - 1).transpose() {
                Ok(object) => Vec::from_iter(object.map(|object| (line, object.json))),
                Err(error) => return Ok(Some(syntax_fault(&error, bytes))),
            },
            _ => vec![(line, value.to_string())],
        };
        take(Document { objects, bytes: tally.bytes })?;
    }
    Ok(None)
}

fn options() -> Options {
    serde_saphyr::options! {
        // As kubectl reads `defaultMode: 0644`.
        legacy_octal_numbers: true,
        // A snippet could show a Secret.
        with_snippet: false,
        emit_comments: false,
        merge_keys: MergeKeyPolicy::AsOrdinary,
        duplicate_keys: DuplicateKeyPolicy::PassThrough,
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: MOST_NODES_FROM_ALIASES },
        budget: serde_saphyr::budget! {
            max_depth: MOST_DEPTH,
            max_nodes: 4 * MOST_NODES,
            max_events: 8 * MOST_NODES,
            max_recorded_anchor_events: MOST_NODES,
            max_total_scalar_bytes: MOST_BYTES,
            enforce_alias_anchor_ratio: false,
        },
    }
}

fn syntax_fault(error: &serde_saphyr::Error, bytes: &[u8]) -> String {
    let message = error.render_with_formatter(&UserMessageFormatter);
    // The parser puts a faulty value between backticks, and the value may be a Secret's.
    let is_value = |position: usize, part: &str| position % 2 == 1 && part.contains(char::is_alphanumeric);
    let parts = message.split('`').enumerate().map(|(n, part)| if is_value(n, part) { "..." } else { part });
    let cause = excerpt(&joined(parts, "`"), 400);
    // Only the parser's own errors have a location. Those of `Node` start with their line.
    let mut fault = error.location().map_or(format!(":{cause}"), |location| format!(":{}: {cause}", location.line()));
    if fault.contains("too large or too complex") {
        fault += &format!(
            "; a document may nest {MOST_DEPTH} levels, have {} nodes, take {MOST_NODES_FROM_ALIASES} of them from \
             aliases and expand to {} MiB",
            4 * MOST_NODES,
            MOST_BYTES >> 20
        );
    }
    // Text that was copied from a web page has them, and they look like any other space.
    if String::from_utf8_lossy(bytes).contains('\u{a0}') {
        fault += "; the file has no-break spaces (U+00A0), so retype them";
    }
    fault
}

/// A document, whose `items` are in the tally and not in the value.
struct TopLevel(Value, Tally);

/// As text, since a parsed object can take a hundred times the room.
struct Object {
    json: String,
    bytes: usize,
}

impl<'de> Deserialize<'de> for TopLevel {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut tally = Tally::default();
        let value = Node { place: Place::TopLevel, tally: &mut tally }.deserialize(deserializer)?;
        Ok(Self(value, tally))
    }
}

impl<'de> Deserialize<'de> for Object {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut tally = Tally::default();
        let value = Node { place: Place::Object, tally: &mut tally }.deserialize(deserializer)?;
        Ok(Self { json: value.to_string(), bytes: tally.bytes })
    }
}

#[derive(Default)]
struct Tally {
    /// Of the last key that was read.
    line: u64,
    kept_nodes: usize,
    bytes: usize,
    items: Vec<(u64, String)>,
}

/// Where in a document a node is.
#[derive(Clone, Copy, PartialEq)]
enum Place {
    TopLevel,
    Items,
    Object,
    Metadata,
    Inside,
    /// In a field that only the server sets.
    Dropped,
}

impl Place {
    fn of_field(self, name: &str) -> Self {
        match (self, name) {
            (Self::Items, _) => Self::Inside,
            (Self::Dropped, _) | (_, MERGE_KEY) => self,
            (Self::TopLevel, "items") => Self::Items,
            (Self::TopLevel | Self::Object, "metadata") => Self::Metadata,
            (Self::TopLevel | Self::Object, "status") | (Self::Metadata, "managedFields") => Self::Dropped,
            _ => Self::Inside,
        }
    }
}

struct Node<'a> {
    place: Place,
    tally: &'a mut Tally,
}

impl Node<'_> {
    fn fault<E: de::Error>(&self, cause: &str) -> E {
        E::custom(format!("{}: {cause}", self.tally.line.max(1)))
    }

    fn count<E: de::Error>(&mut self, bytes: usize) -> Result<(), E> {
        self.tally.bytes += bytes.max(LEAST_NODE_BYTES);
        self.tally.kept_nodes += usize::from(self.place != Place::Dropped);
        if self.tally.kept_nodes > MOST_NODES {
            return Err(self.fault(&format!("an object is over the limit of {MOST_NODES} nodes")));
        }
        Ok(())
    }

    fn scalar<E: de::Error>(mut self, value: impl Into<Value>) -> Result<Value, E> {
        let value = value.into();
        self.count(value.as_str().map_or(0, str::len))?;
        Ok(value)
    }
}

impl<'de> DeserializeSeed<'de> for Node<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Node<'_> {
    type Value = Value;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a value that JSON can hold")
    }

    fn visit_unit<E: de::Error>(self) -> Result<Value, E> {
        self.scalar(())
    }

    fn visit_none<E: de::Error>(self) -> Result<Value, E> {
        self.scalar(())
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<Value, E> {
        self.scalar(value)
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<Value, E> {
        self.scalar(value)
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<Value, E> {
        self.scalar(value)
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<Value, E> {
        self.scalar(value)
    }

    fn visit_str<E: de::Error>(self, value: &str) -> Result<Value, E> {
        self.scalar(value)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Value, A::Error> {
        self.count(0)?;
        let mut values = Vec::new();
        if self.place == Place::Items {
            while let Some(item) = list.next_element::<Spanned<Object>>()? {
                self.tally.bytes += item.value.bytes;
                self.tally.items.push((item.referenced.line(), item.value.json));
            }
        } else {
            while let Some(value) = list.next_element_seed(Node { place: self.place, tally: self.tally })? {
                if self.place != Place::Dropped {
                    values.push(value);
                }
            }
        }
        Ok(values.into())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Value, A::Error> {
        self.count(0)?;
        let (mut fields, mut to_merge) = (Map::new(), Vec::new());
        while let Some(Spanned { value: name, referenced, .. }) = map.next_key::<Spanned<String>>()? {
            self.tally.line = referenced.line();
            self.count(name.len())?;
            if fields.contains_key(&name) {
                return Err(self.fault(&format!("duplicate key {name:?}")));
            }
            let place = self.place.of_field(&name);
            match map.next_value_seed(Node { place, tally: self.tally })? {
                _ if place == Place::Dropped => {}
                Value::Array(maps) if name == MERGE_KEY => to_merge.extend(maps),
                value if name == MERGE_KEY => to_merge.push(value),
                value => {
                    fields.insert(name, value);
                }
            }
        }
        // A map's own fields win, and then those of the first map that is merged.
        for source in to_merge.into_iter().filter(|source| !source.is_null()) {
            let Value::Object(mut merged) = source else {
                return Err(self.fault("the merge key << takes a map, such as *defaults, or a list of them"));
            };
            merged.append(&mut fields);
            fields = merged;
        }
        Ok(fields.into())
    }
}
