//! Parses a crate's source into its modules, with the names that each defines, imports and uses.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use proc_macro2::{Spacing, TokenStream, TokenTree};
use syn::{
    Item, ItemMod, Meta, UseTree,
    visit::{self, Visit},
};

/// The segments of a path. A module's path starts below the crate root.
pub type Segments = Vec<String>;

#[derive(Default)]
pub struct Module {
    pub defined_names: BTreeSet<String>,
    /// Each with the name that it binds.
    pub imports: Vec<(String, Segments)>,
    pub glob_imports: Vec<Segments>,
    /// The paths outside `use` declarations.
    pub used_paths: BTreeSet<Segments>,
}

pub type ModuleTree = BTreeMap<Segments, Module>;

/// It leaves out `#[cfg(test)]` modules.
pub fn parse_crate(root_file: &Path) -> ModuleTree {
    let mut tree = ModuleTree::new();
    add_module(&mut tree, Vec::new(), root_file.parent().unwrap().into(), &parse_file(root_file));
    tree
}

fn parse_file(file: &Path) -> Vec<Item> {
    let source = fs::read_to_string(file).unwrap_or_else(|error| panic!("cannot read {}: {error}", file.display()));
    syn::parse_file(&source).unwrap_or_else(|error| panic!("cannot parse {}: {error}", file.display())).items
}

fn add_module(tree: &mut ModuleTree, path: Segments, directory: PathBuf, items: &[Item]) {
    let mut module = Module::default();
    for item in items {
        match item {
            Item::Mod(child) if is_test_module(child) => {}
            Item::Mod(ItemMod { ident, content, .. }) => {
                let name = ident.to_string();
                let (child_directory, child_path) = (directory.join(&name), [&path[..], &[name]].concat());
                match content {
                    Some((_, items)) => add_module(tree, child_path, child_directory, items),
                    None => {
                        let file = Some(child_directory.with_extension("rs")).filter(|file| file.exists());
                        let items = parse_file(&file.unwrap_or_else(|| child_directory.join("mod.rs")));
                        add_module(tree, child_path, child_directory, &items);
                    }
                }
            }
            _ => {
                module.defined_names.extend(get_defined_name(item).map(ToString::to_string));
                module.visit_item(item);
            }
        }
    }
    tree.insert(path, module);
}

fn is_test_module(module: &ItemMod) -> bool {
    let mut attributes = module.attrs.iter().map(|attribute| &attribute.meta);
    attributes
        .any(|meta| matches!(meta, Meta::List(list) if list.path.is_ident("cfg") && list.tokens.to_string() == "test"))
}

fn get_defined_name(item: &Item) -> Option<&syn::Ident> {
    match item {
        Item::Const(item) => Some(&item.ident),
        Item::Enum(item) => Some(&item.ident),
        Item::Fn(item) => Some(&item.sig.ident),
        Item::Macro(item) => item.ident.as_ref(),
        Item::Static(item) => Some(&item.ident),
        Item::Struct(item) => Some(&item.ident),
        Item::Trait(item) => Some(&item.ident),
        Item::Type(item) => Some(&item.ident),
        _ => None,
    }
}

impl Module {
    fn add_imports(&mut self, prefix: &[String], tree: &UseTree) {
        let extend_prefix = |ident: &syn::Ident| match ident == "self" && !prefix.is_empty() {
            true => prefix.to_vec(),
            false => [prefix, &[ident.to_string()]].concat(),
        };
        match tree {
            UseTree::Path(path) => self.add_imports(&extend_prefix(&path.ident), &path.tree),
            UseTree::Group(group) => group.items.iter().for_each(|tree| self.add_imports(prefix, tree)),
            UseTree::Glob(_) => self.glob_imports.push(prefix.to_vec()),
            UseTree::Rename(rename) => self.imports.push((rename.rename.to_string(), extend_prefix(&rename.ident))),
            UseTree::Name(name) => {
                let path = extend_prefix(&name.ident);
                self.imports.push((path.last().unwrap().clone(), path));
            }
        }
    }

    /// A macro's arguments have no fixed syntax, so each run of identifiers joined by `::` counts as a path.
    fn add_macro_paths(&mut self, tokens: TokenStream) {
        let (mut path, mut colon_count) = (Segments::new(), 0);
        for token in tokens {
            match token {
                TokenTree::Punct(punct)
                    if punct.as_char() == ':' && (colon_count == 1 || punct.spacing() == Spacing::Joint) =>
                {
                    colon_count += 1;
                    continue;
                }
                TokenTree::Ident(ident) if colon_count == 2 => {
                    path.push(ident.to_string());
                    self.used_paths.insert(path.clone());
                }
                TokenTree::Ident(ident) => path = vec![ident.to_string()],
                TokenTree::Group(group) => self.add_macro_paths(group.stream()),
                _ => path.clear(),
            }
            colon_count = 0;
        }
    }
}

impl Visit<'_> for Module {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        if item.leading_colon.is_none() {
            self.add_imports(&[], &item.tree);
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.leading_colon.is_none() {
            self.used_paths.insert(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        }
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, invocation: &syn::Macro) {
        self.add_macro_paths(invocation.tokens.clone());
        visit::visit_macro(self, invocation);
    }

    /// `pub(in path)` imports nothing.
    fn visit_visibility(&mut self, _: &syn::Visibility) {}
}
