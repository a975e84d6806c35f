//! The messages that Hadoop's clients send and expect, with the fields that Heddle uses.

/// Declares messages. Hadoop distinguishes an absent field from a zero, so each field is optional or repeated.
macro_rules! messages {
    ($($(#[$doc:meta])* $name:ident { $($tag:literal $field:ident: $label:ident $kind:ident $type:ty,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, PartialEq, prost::Message)]
        pub struct $name {
            $(#[prost($kind, $label, tag = $tag)] pub $field: $type,)*
        }
    )*};
}

mod calls;
mod credentials;
mod records;
mod rpc;
pub mod sasl;

pub use self::{calls::*, records::*, rpc::*};

pub const MAGIC: &[u8] = b"hrpc";
