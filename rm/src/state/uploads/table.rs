//! The uploads' rows, by owner and hash.

use std::collections::BTreeMap;

use crate::records::UploadRow;

pub(in crate::state) struct UploadTable {
    /// By [`UploadRow::key`], so one owner's rows are adjacent.
    uploads: BTreeMap<String, UploadRow>,
}

impl UploadTable {
    pub fn new(rows: Vec<UploadRow>) -> Self {
        Self { uploads: rows.into_iter().map(|row| (row.key.clone(), row)).collect() }
    }

    pub fn get(&self, key: &str) -> Option<&UploadRow> {
        self.uploads.get(key)
    }

    pub fn contains_key(&self, key: &str) -> bool {
        self.uploads.contains_key(key)
    }

    pub fn values(&self) -> impl Iterator<Item = &UploadRow> {
        self.uploads.values()
    }

    pub fn list_by_owner(&self, owner: &str) -> impl Iterator<Item = &UploadRow> {
        let rows = self.uploads.range(format!("{owner}/")..).map(|(_, row)| row);
        rows.take_while(move |row| row.get_owner() == owner)
    }

    /// Replaces the row with the same key.
    pub fn insert(&mut self, row: UploadRow) {
        self.uploads.insert(row.key.clone(), row);
    }

    pub fn remove(&mut self, key: &str) -> Option<UploadRow> {
        self.uploads.remove(key)
    }
}
