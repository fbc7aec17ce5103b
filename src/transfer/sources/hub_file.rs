//! One file on a Hub. Its rate limit counts requests, so reading a file in order takes only a few.

use std::ops::Range;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use reqwest::{Response, StatusCode, Url};

use crate::transfer::clients::{HubClient, RequestError, Retries};

/// Several readers look at the start of a file, so that much is kept.
const START_BYTES: u64 = 16 << 10;

pub struct HubFile {
    client: Arc<HubClient>,
    url: Url,
    size: u64,
    start: Option<Bytes>,
    /// The last read beyond the file's start ended here.
    last_end: Option<u64>,
    download: Option<Download>,
}

struct Download {
    response: Response,
    unread: Bytes,
    /// This range of the file reaches from the first unread byte to the end of the response.
    left: Range<u64>,
}

impl HubFile {
    pub fn new(client: Arc<HubClient>, url: Url, size: u64) -> Self {
        Self { client, url, size, start: None, last_end: None, download: None }
    }

    pub async fn read(&mut self, range: Range<u64>) -> Result<Bytes, RequestError> {
        if range.end > START_BYTES {
            // A read that goes on from the last one is taken to be followed by more.
            let end = if self.last_end == Some(range.start) { self.size } else { range.end };
            self.last_end = Some(range.end);
            return self.fetch(range, end).await;
        }
        let start = match self.start.clone() {
            Some(start) => start,
            None => self.fetch(0..START_BYTES.min(self.size), START_BYTES.min(self.size)).await?,
        };
        Ok(self.start.insert(start).slice(range.start as usize..range.end as usize))
    }

    /// A new request asks for all up to `end`.
    async fn fetch(&mut self, range: Range<u64>, end: u64) -> Result<Bytes, RequestError> {
        let (mut bytes, mut retries) = (Vec::new(), Retries::default());
        while let Err(error) = self.fetch_rest(&range, end, &mut bytes).await {
            retries.pause(error).await?;
        }
        Ok(bytes.into())
    }

    async fn fetch_rest(
        &mut self,
        range: &Range<u64>,
        end: u64,
        bytes: &mut Vec<u8>,
    ) -> Result<(), RequestError> {
        let from = range.start + bytes.len() as u64;
        let suits = |open: &Download| open.left.start == from && open.left.end >= range.end;
        let mut download = match self.download.take().filter(suits) {
            Some(download) => download,
            None => {
                let response =
                    self.client.get(&self.url, Some(&format!("bytes={from}-{}", end - 1))).await?;
                // A mirror may ignore the range, and send the whole file.
                let left =
                    if response.status() == StatusCode::OK { 0..self.size } else { from..end };
                Download { response, unread: Bytes::new(), left }
            }
        };
        while download.left.start < range.end {
            if download.unread.is_empty() {
                let chunk = self.client.http.read(download.response.chunk()).await?;
                download.unread = chunk.ok_or_else(|| {
                    RequestError::transient("the hub sends less of it than it listed".into())
                })?;
            }
            let Download { unread, left, .. } = &mut download;
            let within =
                |offset: u64| offset.saturating_sub(left.start).min(unread.len() as u64) as usize;
            let (skipped, taken) = (within(from), within(range.end));
            bytes.extend_from_slice(&unread[skipped..taken]);
            unread.advance(taken);
            left.start += taken as u64;
        }
        self.download =
            Some(download).filter(|download| !download.left.is_empty() && end > range.end);
        Ok(())
    }
}
