use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use serde_json::Value;

pub type Properties = BTreeMap<String, Property>;

/// A typed value attached to a message, which subscription filters can test.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(remote = "Self")]
pub enum Property {
    Null,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(String),
}

// JSON carries the bare value; the binary formats cannot tell types apart without the derived tag.
impl Serialize for Property {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if !serializer.is_human_readable() {
            return Property::serialize(self, serializer);
        }
        match self {
            Property::Null => serializer.serialize_unit(),
            Property::Bool(value) => value.serialize(serializer),
            Property::Int(value) => value.serialize(serializer),
            Property::Float(value) => value.serialize(serializer),
            Property::Text(value) => value.serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for Property {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if !deserializer.is_human_readable() {
            return Property::deserialize(deserializer);
        }
        match Value::deserialize(deserializer)? {
            Value::Null => Ok(Property::Null),
            Value::Bool(value) => Ok(Property::Bool(value)),
            Value::String(value) => Ok(Property::Text(value)),
            Value::Number(number) => match (number.as_i64(), number.as_f64()) {
                (Some(value), _) => Ok(Property::Int(value)),
                (None, Some(value)) if number.is_f64() => Ok(Property::Float(value)),
                _ => Err(de::Error::custom("an integer property must fit in 64 signed bits")),
            },
            _ => Err(de::Error::custom("a property must be text, a number, a boolean or null")),
        }
    }
}

impl fmt::Display for Property {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Property::Null => Ok(()),
            Property::Bool(value) => value.fmt(formatter),
            Property::Int(value) => value.fmt(formatter),
            Property::Float(value) => value.fmt(formatter),
            Property::Text(value) => value.fmt(formatter),
        }
    }
}
