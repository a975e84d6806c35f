//! The order in which pending requests are served, and the index that finds the next one that fits.

pub(crate) mod rank;
pub(crate) mod request_class_table;
pub(crate) mod requests;
pub(crate) mod search;
