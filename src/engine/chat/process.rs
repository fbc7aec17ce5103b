//! A template is a user's program, and a few lines of one can fill any memory. So it runs contained.

use super::{Chat, Rendered, Template, jinja, unusable};
use crate::engine::base::contained::{self, ChildLimits};
use crate::engine::base::error::Result;

pub const TASK: &str = "render-chats";
const LIMITS: ChildLimits = ChildLimits { memory_bytes: 256 << 20, cpu_seconds: 10 };

impl Template {
    pub fn render(&self, chats: &[Chat]) -> Result<Vec<Rendered>> {
        contained::run(TASK, &(self, chats), LIMITS)?.map_err(|problem| unusable(&problem))
    }
}

pub fn serve() -> std::io::Result<()> {
    contained::answer(|(template, chats): (Template, Vec<Chat>)| jinja::render(&template, &chats))
}
