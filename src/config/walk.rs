//! Lists the settings that have a mark, by going through a config as serde would write it.

use std::path::PathBuf;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde::ser::{self, Impossible};

use super::marks::{self, AnyPath};
use super::native;

/// The dotted keys of the settings in `config` that have `mark`. A list's items are numbered.
pub fn marked(config: &impl Serialize, mark: &'static str) -> Vec<String> {
    let mut keys = Vec::new();
    let walk = Walk { mark, key: String::new(), items: 0, keys: &mut keys };
    config.serialize(walk).expect("settings are plain data");
    keys
}

/// The files and folders that the settings in `config` name.
pub fn paths(config: &impl Serialize) -> Vec<PathBuf> {
    let values = native::tree(config);
    let mut paths = Vec::new();
    for key in marked(config, marks::PATH) {
        let Some(value) = values.pointer(&native::pointer(&key)) else { continue };
        if let Ok(AnyPath(path)) = serde_json::from_value(value.clone()) {
            paths.push(path);
        }
    }
    paths
}

/// `config` with each of those as `change` makes it.
pub fn with_paths<T: Serialize + DeserializeOwned>(
    config: &T,
    change: impl Fn(PathBuf) -> PathBuf,
) -> T {
    let mut values = native::tree(config);
    for key in marked(config, marks::PATH) {
        let Some(value) = values.pointer_mut(&native::pointer(&key)) else { continue };
        if let Ok(AnyPath(path)) = serde_json::from_value(value.clone()) {
            *value = native::tree(&AnyPath(change(path)));
        }
    }
    T::deserialize(&values).expect("only paths have changed")
}

struct Walk<'a> {
    mark: &'static str,
    /// The dotted key of the value that is being visited.
    key: String,
    /// How many of a list's items have been seen.
    items: usize,
    keys: &'a mut Vec<String>,
}

type Walked<T = ()> = Result<T, serde_json::Error>;

impl Walk<'_> {
    fn enter(&mut self, name: &str, value: &(impl Serialize + ?Sized)) -> Walked {
        let key = if self.key.is_empty() { name.into() } else { format!("{}.{name}", self.key) };
        value.serialize(Walk { mark: self.mark, key, items: 0, keys: self.keys })
    }
}

/// Values that hold no settings.
macro_rules! leaves {
    ($($method:ident($($argument:ty),*))*) => {
        $(fn $method(self, $(_: $argument),*) -> Walked {
            Ok(())
        })*
    };
}

/// Shapes that no setting has.
macro_rules! absent {
    ($($method:ident($($argument:ty),*))*) => {
        $(fn $method(self, $(_: $argument),*) -> Walked<Impossible<(), serde_json::Error>> {
            Err(ser::Error::custom(stringify!($method)))
        })*
    };
}

impl ser::Serializer for Walk<'_> {
    type Ok = ();
    type Error = serde_json::Error;
    type SerializeStruct = Self;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeMap = Self;
    type SerializeTupleStruct = Impossible<(), Self::Error>;
    type SerializeTupleVariant = Impossible<(), Self::Error>;
    type SerializeStructVariant = Impossible<(), Self::Error>;

    leaves! {
        serialize_bool(bool) serialize_char(char) serialize_str(&str) serialize_bytes(&[u8])
        serialize_i8(i8) serialize_i16(i16) serialize_i32(i32) serialize_i64(i64)
        serialize_u8(u8) serialize_u16(u16) serialize_u32(u32) serialize_u64(u64)
        serialize_f32(f32) serialize_f64(f64) serialize_none() serialize_unit()
        serialize_unit_struct(&'static str) serialize_unit_variant(&'static str, u32, &'static str)
    }

    absent! {
        serialize_tuple_struct(&'static str, usize)
        serialize_tuple_variant(&'static str, u32, &'static str, usize)
        serialize_struct_variant(&'static str, u32, &'static str, usize)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        name: &'static str,
        value: &T,
    ) -> Walked {
        if name == self.mark {
            self.keys.push(self.key.clone());
        }
        value.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        mut self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        value: &T,
    ) -> Walked {
        self.enter(variant, value)
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Walked {
        value.serialize(self)
    }

    fn serialize_struct(self, _: &'static str, _: usize) -> Walked<Self> {
        Ok(self)
    }

    fn serialize_seq(self, _: Option<usize>) -> Walked<Self> {
        Ok(self)
    }

    fn serialize_tuple(self, _: usize) -> Walked<Self> {
        Ok(self)
    }

    fn serialize_map(self, _: Option<usize>) -> Walked<Self> {
        Ok(self)
    }
}

impl ser::SerializeStruct for Walk<'_> {
    type Ok = ();
    type Error = serde_json::Error;

    fn serialize_field<T: Serialize + ?Sized>(&mut self, name: &'static str, value: &T) -> Walked {
        self.enter(name, value)
    }

    fn end(self) -> Walked {
        Ok(())
    }
}

impl ser::SerializeSeq for Walk<'_> {
    type Ok = ();
    type Error = serde_json::Error;

    fn serialize_element<T: Serialize + ?Sized>(&mut self, value: &T) -> Walked {
        self.items += 1;
        self.enter(&(self.items - 1).to_string(), value)
    }

    fn end(self) -> Walked {
        Ok(())
    }
}

impl ser::SerializeTuple for Walk<'_> {
    type Ok = ();
    type Error = serde_json::Error;

    fn serialize_element<T: Serialize + ?Sized>(&mut self, value: &T) -> Walked {
        ser::SerializeSeq::serialize_element(self, value)
    }

    fn end(self) -> Walked {
        Ok(())
    }
}

/// A map is one setting, whose keys are the user's.
impl ser::SerializeMap for Walk<'_> {
    type Ok = ();
    type Error = serde_json::Error;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, _: &T) -> Walked {
        Ok(())
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, _: &T) -> Walked {
        Ok(())
    }

    fn end(self) -> Walked {
        Ok(())
    }
}
