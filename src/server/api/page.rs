//! The web page. Its files are in the binary, and it uses the API like any other client.

use axum::Router;
use axum::http::header;
use axum::routing::get;

use crate::render::html::STYLE;

const POLICY: &str =
    "default-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'";
const CSS: &str = "text/css; charset=utf-8";
const SCRIPT: &str = "text/javascript; charset=utf-8";
const FILES: [(&str, &str, &str); 10] = [
    ("/", "text/html; charset=utf-8", include_str!("../web/index.html")),
    ("/web/style.css", CSS, STYLE),
    ("/web/page.css", CSS, include_str!("../web/page.css")),
    ("/web/api.js", SCRIPT, include_str!("../web/api.js")),
    ("/web/choices.js", SCRIPT, include_str!("../web/choices.js")),
    ("/web/dom.js", SCRIPT, include_str!("../web/dom.js")),
    ("/web/form.js", SCRIPT, include_str!("../web/form.js")),
    ("/web/lists.js", SCRIPT, include_str!("../web/lists.js")),
    ("/web/model.js", SCRIPT, include_str!("../web/model.js")),
    ("/web/page.js", SCRIPT, include_str!("../web/page.js")),
];

pub fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    FILES.into_iter().fold(Router::new(), |router, (path, media_type, content)| {
        let headers = [
            (header::CONTENT_TYPE, media_type),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get((headers, content)))
    })
}
