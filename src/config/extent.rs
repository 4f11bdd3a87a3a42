//! Bounds what a config unfolds to. A small file can stand for gigabytes, through YAML's aliases,
//! a long key over many values, or a long text that every item of a list inherits.

use std::fmt;
use std::mem::MaybeUninit;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use unsafe_libyaml_norway as unsafe_libyaml;

use crate::size::describe;

/// Enough for tens of thousands of folders, each with its own settings.
const MAX_VALUES: usize = 500_000;
pub const MAX_UNFOLDED_BYTES: usize = 64 << 20;
/// The YAML reader's own limit, which it applies only once it has scanned the whole text.
const MAX_DEPTH: usize = 128;
/// A number is parsed again for each alias of it.
const MAX_DIGITS: usize = 1024;
/// A `%TAG` line is compared with every other, and copied to each value that uses it.
const MAX_TAG_BYTES: usize = 256;

/// The limit that a config passes, as the rest of a sentence about it.
pub type Excess = String;

/// Goes through a config's values and keeps none. Faults of syntax are left to its reader.
pub fn check<'de>(config: impl Deserializer<'de>) -> Result<(), Excess> {
    let mut extent = Extent::default();
    Node { extent: &mut extent, key_len: 0 }.deserialize(config).ok();
    extent.check()
}

/// The same for YAML, whose scanner takes a time that grows with the square of the depth.
pub fn check_yaml(text: &str) -> Result<(), Excess> {
    let lines = text.split(['\n', '\r', '\u{85}', '\u{2028}', '\u{2029}', '\u{feff}']);
    if lines.filter(|line| line.starts_with("%TAG")).map(str::len).sum::<usize>() > MAX_TAG_BYTES {
        return Err(format!("has more than {MAX_TAG_BYTES} bytes of %TAG lines"));
    }

    let mut depth = 0;
    let mut scalars = 0;
    let mut extent = Extent::default();
    each_yaml_event(text, |kind, scalar| {
        match kind {
            unsafe_libyaml::YAML_SEQUENCE_START_EVENT
            | unsafe_libyaml::YAML_MAPPING_START_EVENT => depth += 1,
            unsafe_libyaml::YAML_SEQUENCE_END_EVENT | unsafe_libyaml::YAML_MAPPING_END_EVENT => {
                depth -= 1;
                extent.values += 1;
            }
            // Half of them may be keys.
            unsafe_libyaml::YAML_SCALAR_EVENT | unsafe_libyaml::YAML_ALIAS_EVENT => {
                scalars += 1;
                extent.values += scalars % 2;
            }
            _ => {}
        }
        if depth > MAX_DEPTH {
            return Err(format!("is nested more than {MAX_DEPTH} deep"));
        }
        if digits(scalar) > MAX_DIGITS {
            return Err(format!("has a number of more than {MAX_DIGITS} digits"));
        }
        extent.check()
    })?;
    check(serde_norway::Deserializer::from_str(text))
}

/// The length of any number that `scalar` starts with, with its sign, base and exponent.
fn digits(scalar: &[u8]) -> usize {
    let is_numeric = scalar.iter().take(3).any(u8::is_ascii_digit);
    scalar.iter().take_while(|byte| is_numeric && b"0123456789+-._eEoxb".contains(byte)).count()
}

/// Gives `visit` the kind of each event, and a scalar's text, up to the end or a fault of syntax.
/// serde_norway runs this same parser, but cannot be stopped part of the way.
fn each_yaml_event(
    text: &str,
    mut visit: impl FnMut(unsafe_libyaml::yaml_event_type_t, &[u8]) -> Result<(), Excess>,
) -> Result<(), Excess> {
    let mut parser = MaybeUninit::<unsafe_libyaml::yaml_parser_t>::uninit();
    let mut event = MaybeUninit::<unsafe_libyaml::yaml_event_t>::uninit();
    let (parser, event) = (parser.as_mut_ptr(), event.as_mut_ptr());
    let mut result = Ok(());
    // SAFETY: the parser is initialized before it is used, does not move, and is deleted while
    // `text` lives. An event is read only between its parsing and its deletion, and its `scalar`
    // only if it is one.
    unsafe {
        assert!(unsafe_libyaml::yaml_parser_initialize(parser).ok, "a parser takes little memory");
        unsafe_libyaml::yaml_parser_set_encoding(parser, unsafe_libyaml::YAML_UTF8_ENCODING);
        unsafe_libyaml::yaml_parser_set_input_string(parser, text.as_ptr(), text.len() as u64);
        while result.is_ok() && unsafe_libyaml::yaml_parser_parse(parser, event).ok {
            let kind = (*event).type_;
            let scalar = match kind {
                unsafe_libyaml::YAML_STREAM_END_EVENT => break,
                unsafe_libyaml::YAML_SCALAR_EVENT => {
                    let scalar = (*event).data.scalar;
                    std::slice::from_raw_parts(scalar.value, scalar.length as usize)
                }
                _ => &[],
            };
            result = visit(kind, scalar);
            unsafe_libyaml::yaml_event_delete(event);
        }
        unsafe_libyaml::yaml_parser_delete(parser);
    }
    result
}

#[derive(Default)]
struct Extent {
    values: usize,
    /// Of the texts, and of each value's whole dotted key.
    bytes: usize,
    /// In all lists together.
    items: usize,
    longest_text: usize,
}

impl Extent {
    fn check(&self) -> Result<(), Excess> {
        if self.values > MAX_VALUES {
            return Err(format!("unfolds to more than {MAX_VALUES} values"));
        }
        // Any folder or prompt in a list may inherit any text.
        if self.bytes.max(self.items.saturating_mul(self.longest_text)) > MAX_UNFOLDED_BYTES {
            return Err(too_much_text());
        }
        Ok(())
    }
}

pub fn too_much_text() -> Excess {
    format!("may unfold to more than {} of text", describe(MAX_UNFOLDED_BYTES as u64))
}

/// Adds one value, and all that is in it, to `extent`.
struct Node<'a> {
    extent: &'a mut Extent,
    key_len: usize,
}

impl<'de> DeserializeSeed<'de> for Node<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, value: D) -> Result<(), D::Error> {
        self.extent.values += 1;
        self.extent.bytes += self.key_len;
        self.extent.check().map_err(de::Error::custom)?;
        value.deserialize_any(self)
    }
}

macro_rules! accept {
    ($($method:ident($($kind:ty)?)),*) => {
        $(fn $method<E>(self $(, _: $kind)?) -> Result<(), E> {
            Ok(())
        })*
    };
}

impl<'de> Visitor<'de> for Node<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any value")
    }

    accept!(visit_unit(), visit_none(), visit_bool(bool), visit_f64(f64));
    accept!(visit_i64(i64), visit_u64(u64), visit_i128(i128), visit_u128(u128));

    fn visit_str<E>(self, text: &str) -> Result<(), E> {
        self.extent.bytes += text.len();
        self.extent.longest_text = self.extent.longest_text.max(text.len());
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        let Self { extent, key_len } = self;
        while list.next_element_seed(Node { extent, key_len })?.is_some() {
            extent.items += 1;
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut table: A) -> Result<(), A::Error> {
        while let Some(key) = table.next_key::<String>()? {
            let key_len = self.key_len + 1 + key.len();
            table.next_value_seed(Node { extent: self.extent, key_len })?;
        }
        Ok(())
    }
}
