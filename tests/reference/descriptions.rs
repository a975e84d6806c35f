//! Descriptions of the items whose doc comment is absent or does not reach the binary's interfaces.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
};

const FILE_PATH: &str = "tests/reference/descriptions.toml";

pub struct Descriptions {
    /// The table cells of each item, by `SECTION.ITEM`.
    cells_by_key: BTreeMap<String, Vec<String>>,
    used_keys: RefCell<BTreeSet<String>>,
    missing_keys: RefCell<BTreeSet<String>>,
}

impl Descriptions {
    pub fn load() -> Self {
        let text = std::fs::read_to_string(format!("{}/{FILE_PATH}", crate::REPOSITORY_ROOT)).unwrap();
        let sections: BTreeMap<String, toml::Table> = toml::from_str(&text).unwrap();
        let mut cells_by_key = BTreeMap::new();
        for (section, entries) in sections {
            for (item, value) in entries {
                let cells = match value {
                    toml::Value::String(description) => vec![description],
                    list => list.try_into().unwrap(),
                };
                cells_by_key.insert(format!("{section}.{item}"), cells);
            }
        }
        Self { cells_by_key, used_keys: RefCell::default(), missing_keys: RefCell::default() }
    }

    /// Returns the file's cells for `item`, or else `doc_comment` as a single cell.
    pub fn get_cells(&self, section: &str, item: &str, doc_comment: Option<&str>) -> Vec<String> {
        let key = format!("{section}.{item}");
        if let Some(cells) = self.cells_by_key.get(&key) {
            self.used_keys.borrow_mut().insert(key);
            return cells.clone();
        }
        if doc_comment.is_none_or(str::is_empty) {
            self.missing_keys.borrow_mut().insert(key);
        }
        vec![doc_comment.unwrap_or_default().to_owned()]
    }

    /// Panics if an item had no description, or if the file describes an item that does not exist.
    pub fn assert_complete(self) {
        let (used_keys, missing_keys) = (self.used_keys.into_inner(), self.missing_keys.into_inner());
        let unused_keys: Vec<_> = self.cells_by_key.keys().filter(|key| !used_keys.contains(*key)).collect();
        assert!(
            missing_keys.is_empty() && unused_keys.is_empty(),
            "items that need a doc comment or an entry in {FILE_PATH}: {missing_keys:#?}\n\
             entries of that file that match no item: {unused_keys:#?}"
        );
    }
}
