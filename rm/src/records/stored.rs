//! Serializes the types of other crates through their `*Record` definitions, with no copy.
//!
//! Each of those is a serde remote definition, so a field or variant that is added to the original type fails to
//! compile until it has a stored form. Mark a field of such a type, or of a collection of it, `with = "stored"`.
//! Serde then requires the key even for an `Option`, unless the field also has `default`.

use std::{collections::BTreeMap, fmt, sync::Arc};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub(crate) trait StoredForm: Sized {
    fn serialize_record<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error>;
    fn deserialize_record<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error>;
}

/// Implements [`StoredForm`] for each type through its remote definition.
macro_rules! impl_stored_form {
    ($($type:ty => $record:ty),+ $(,)?) => {$(
        impl $crate::records::stored::StoredForm for $type {
            fn serialize_record<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                <$record>::serialize(self, serializer)
            }

            fn deserialize_record<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                <$record>::deserialize(deserializer)
            }
        }
    )+};
}
pub(super) use impl_stored_form;

pub(super) fn serialize<T: StoredForm, S: Serializer>(value: &T, serializer: S) -> Result<S::Ok, S::Error> {
    value.serialize_record(serializer)
}

pub(super) fn deserialize<'de, T: StoredForm, D: Deserializer<'de>>(deserializer: D) -> Result<T, D::Error> {
    T::deserialize_record(deserializer)
}

/// `Stored<&T>` serializes in the stored form of `T`, and `Stored<T>` deserializes from it.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Stored<T>(pub T);

impl<T: StoredForm> Serialize for Stored<&T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize_record(serializer)
    }
}

impl<'de, T: StoredForm> Deserialize<'de> for Stored<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        T::deserialize_record(deserializer).map(Self)
    }
}

/// The stored name of a unit variant, for a column. It fails for any other value.
impl<T: StoredForm> fmt::Display for Stored<&T> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.serialize_record(formatter)
    }
}

impl<T: StoredForm> StoredForm for Option<T> {
    fn serialize_record<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.as_ref().map(Stored).serialize(serializer)
    }

    fn deserialize_record<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Option::deserialize(deserializer)?.map(|Stored(value)| value))
    }
}

impl<T: StoredForm> StoredForm for Arc<T> {
    fn serialize_record<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        T::serialize_record(self, serializer)
    }

    fn deserialize_record<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        T::deserialize_record(deserializer).map(Self::new)
    }
}

impl<T: StoredForm> StoredForm for Vec<T> {
    fn serialize_record<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter().map(Stored))
    }

    fn deserialize_record<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Vec::deserialize(deserializer)?.into_iter().map(|Stored(value)| value).collect())
    }
}

impl<K: StoredForm + Ord, V: StoredForm> StoredForm for BTreeMap<K, V> {
    fn serialize_record<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter().map(|(key, value)| (Stored(key), Stored(value))))
    }

    fn deserialize_record<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(BTreeMap::deserialize(deserializer)?.into_iter().map(|(Stored(key), Stored(value))| (key, value)).collect())
    }
}
