//! One page of a list.

use std::str::FromStr;

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{Code, Problem};

const DEFAULT_PAGE_SIZE: usize = 100;
const MAX_PAGE_SIZE: usize = 1000;

#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct PageRequest {
    /// The `next` of the previous page.
    cursor: Option<String>,
    /// Items per page: 100 by default, and at most 1,000.
    limit: Option<u32>,
}

impl PageRequest {
    pub fn new(cursor: Option<String>, limit: u32) -> Self {
        Self { cursor, limit: Some(limit) }
    }

    /// For a caller that discards most items, and would otherwise fetch them a few at a time.
    #[must_use]
    pub fn with_min_limit(self) -> Self {
        Self { limit: self.limit.max(Some(DEFAULT_PAGE_SIZE as u32)), ..self }
    }

    pub fn get_limit(&self) -> usize {
        self.limit.map_or(DEFAULT_PAGE_SIZE, |limit| limit as usize).clamp(1, MAX_PAGE_SIZE)
    }

    pub fn parse_cursor<T: FromStr>(&self) -> Result<Option<T>, Problem> {
        let describe_error =
            |_| Problem::new(Code::InvalidRequest, "cursor must be the `next` of an earlier page of this list");
        let cursor = self.cursor.as_deref().filter(|cursor| !cursor.is_empty());
        cursor.map(|cursor| cursor.parse().map_err(describe_error)).transpose()
    }
}

/// Fetches pages from `cursor` on, until the list ends or has yielded `max_count` items.
pub async fn collect_pages<T, E, F: Future<Output = Result<Page<T>, E>>>(
    mut cursor: Option<String>,
    max_count: usize,
    mut fetch_page: impl FnMut(PageRequest) -> F,
) -> Result<Vec<T>, E> {
    let mut items = Vec::new();
    loop {
        let page = fetch_page(PageRequest::new(cursor, (max_count - items.len()).min(MAX_PAGE_SIZE) as u32)).await?;
        items.extend(page.items.into_iter().take(max_count - items.len()));
        cursor = page.next;
        if cursor.is_none() || items.len() == max_count {
            return Ok(items);
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Page<T> {
    pub items: Vec<T>,
    /// The `?cursor=` value of the next page; null on the last page.
    pub next: Option<String>,
}

impl<T> Page<T> {
    /// Builds a page from up to `limit + 1` items. The extra item indicates that another page follows.
    pub fn from_items(mut items: Vec<T>, limit: usize, format_cursor: impl Fn(&T) -> String) -> Self {
        let has_more = items.len() > limit;
        items.truncate(limit);
        Self { next: items.last().filter(|_| has_more).map(format_cursor), items }
    }

    pub fn map<U>(self, convert: impl FnMut(T) -> U) -> Page<U> {
        Page { items: self.items.into_iter().map(convert).collect(), next: self.next }
    }
}

/// A whole list as one page.
impl<T> From<Vec<T>> for Page<T> {
    fn from(items: Vec<T>) -> Self {
        Self { items, next: None }
    }
}
