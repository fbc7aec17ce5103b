//! Lists, a page at a time.

/// A page ends early once its items have this much text.
const MAX_PAGE_BYTES: usize = 4 << 20;

/// Lists are read newest first.
pub struct Page {
    pub limit: u64,
    /// The page has only ids below this one.
    pub before: Option<String>,
}

impl Page {
    /// The largest page takes this much memory as rows, as values and as JSON.
    pub const MEMORY_BYTES: u64 = 4 * MAX_PAGE_BYTES as u64;

    /// Sorts after every id.
    pub(super) fn upper_bound(&self) -> &str {
        self.before.as_deref().unwrap_or("z")
    }

    /// One row more than the limit tells whether there is a next page.
    pub(super) fn rows(&self) -> i64 {
        self.limit as i64 + 1
    }
}

pub struct Listed<T> {
    pub items: Vec<T>,
    pub has_more: bool,
    bytes: usize,
}

impl<T> Default for Listed<T> {
    fn default() -> Self {
        Self { items: Vec::new(), has_more: false, bytes: 0 }
    }
}

impl<T> Listed<T> {
    /// Returns false if the item belongs to the next page.
    pub fn push(&mut self, item: T, bytes: usize, page: &Page) -> bool {
        self.has_more = self.items.len() as u64 == page.limit || self.bytes > MAX_PAGE_BYTES;
        if !self.has_more {
            self.items.push(item);
            self.bytes += bytes;
        }
        !self.has_more
    }

    pub fn with_items<U>(&self, items: Vec<U>) -> Listed<U> {
        Listed { items, has_more: self.has_more, bytes: self.bytes }
    }

    pub fn next_cursor(&self, id: fn(&T) -> &String) -> Option<String> {
        self.items.last().filter(|_| self.has_more).map(id).cloned()
    }
}
