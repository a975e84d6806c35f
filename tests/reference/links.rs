//! Checks that the manual's relative links and anchors resolve.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use crate::REPOSITORY_ROOT;

fn find_markdown_files(directory: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    let files = paths.flat_map(|path| if path.is_dir() { find_markdown_files(&path) } else { vec![path] });
    files.filter(|path| path.extension().is_some_and(|extension| extension == "md")).collect()
}

/// Returns the text of the page at `path`, without its fenced code blocks.
fn read_prose(path: &Path) -> String {
    fs::read_to_string(path).unwrap().split("```").step_by(2).collect()
}

/// Returns the anchor that GitHub generates for each heading.
fn list_anchors(prose: &str) -> BTreeSet<String> {
    let headings = prose.lines().filter_map(|line| line.strip_prefix('#')?.trim_start_matches('#').strip_prefix(' '));
    let is_retained = |character: char| character.is_alphanumeric() || matches!(character, '-' | '_');
    headings.map(|heading| heading.to_lowercase().replace(' ', "-").matches(is_retained).collect()).collect()
}

fn list_relative_links(prose: &str) -> impl Iterator<Item = &str> {
    let targets = prose.split("](").skip(1).filter_map(|text| Some(text.split_once(')')?.0));
    targets.filter(|target| !target.contains("://"))
}

fn is_valid_link(page_path: &Path, link: &str) -> bool {
    let (relative_path, anchor) = link.split_once('#').unwrap_or((link, ""));
    let target_path = if relative_path.is_empty() { page_path.into() } else { page_path.with_file_name(relative_path) };
    target_path.exists() && (anchor.is_empty() || list_anchors(&read_prose(&target_path)).contains(anchor))
}

#[test]
fn relative_links_and_anchors_resolve() {
    let root = Path::new(REPOSITORY_ROOT);
    let mut page_paths = find_markdown_files(&root.join("docs"));
    page_paths.extend(["README.md", "CHANGELOG.md", "bench/README.md"].map(|name| root.join(name)));
    let mut broken_links = Vec::new();
    for page_path in page_paths {
        for link in list_relative_links(&read_prose(&page_path)).filter(|link| !is_valid_link(&page_path, link)) {
            broken_links.push(format!("{}: {link}", page_path.display()));
        }
    }
    assert!(broken_links.is_empty(), "broken links: {broken_links:#?}");
}

#[test]
fn link_check_rejects_missing_files_and_anchors() {
    let readme_path = Path::new(REPOSITORY_ROOT).join("README.md");
    assert!(is_valid_link(&readme_path, "#heddle"));
    for link in ["docs/missing.md", "#missing-anchor", "CHANGELOG.md#missing-anchor"] {
        assert!(!is_valid_link(&readme_path, link), "{link} was accepted");
    }
}

#[test]
fn readme_links_to_every_page() {
    let root = Path::new(REPOSITORY_ROOT);
    let readme = read_prose(&root.join("README.md"));
    let linked_paths: BTreeSet<_> = list_relative_links(&readme).map(|link| root.join(link)).collect();
    let mut unlinked_paths = find_markdown_files(&root.join("docs"));
    unlinked_paths.retain(|path| !linked_paths.contains(path));
    assert!(unlinked_paths.is_empty(), "README.md does not link to {unlinked_paths:#?}");
}
