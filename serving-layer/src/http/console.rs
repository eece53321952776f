//! The web console's files, which are part of the binary. They hold no data, so they need no token.

use std::collections::HashMap;
use std::sync::LazyLock;

use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, ETAG, IF_NONE_MATCH, REFERRER_POLICY,
    X_CONTENT_TYPE_OPTIONS,
};
use axum::http::{HeaderMap, StatusCode};
use axum::response::IntoResponse;
use dovetail_shared_logic::Error;

use super::Reply;
use super::extract::Name;

/// Nothing inline, nothing evaluated, nothing from elsewhere: text that did become markup could not act.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

macro_rules! embed {
    ($($name:literal),* $(,)?) => {
        [$(($name, include_str!(concat!("../../console/src/", $name)))),*]
    };
}

const SOURCES: &[(&str, &str)] = &embed![
    "api.js",
    "bars.js",
    "base.css",
    "chart.js",
    "costs.js",
    "csv.js",
    "dashboard-edits.js",
    "dashboard-forms.js",
    "dashboard-page.js",
    "dialog.js",
    "dom.js",
    "editor.js",
    "fit.js",
    "freshness.js",
    "history.js",
    "icon.svg",
    "index.html",
    "job-tables.js",
    "labels.js",
    "layers-page.js",
    "layers.css",
    "main.js",
    "notices.js",
    "pages.css",
    "plot.js",
    "poll.js",
    "schema.js",
    "sql-page.js",
    "sql-text.js",
    "table.js",
    "theme.js",
    "times.js",
    "total.js",
    "values.js",
];

/// The crate offers the library only inside HTML, as the first of two script elements.
static PLOTLY: LazyLock<String> = LazyLock::new(|| {
    let html = plotly::Plot::offline_js_sources();
    let script = html.split_once('>').and_then(|(_, rest)| rest.split_once("</script>"));
    script.map_or("", |(script, _)| script).to_owned()
});

struct Asset {
    text: &'static str,
    media_type: &'static str,
    etag: String,
}

static ASSETS: LazyLock<HashMap<&str, Asset>> = LazyLock::new(|| {
    let files = SOURCES.iter().copied().chain([("plotly.js", PLOTLY.as_str())]);
    let assets = files.map(|(name, text)| {
        let etag = format!("\"{:x}-{:x}\"", text.len(), crc32fast::hash(text.as_bytes()));
        (name, Asset { text, media_type: media_type(name), etag })
    });
    assets.collect()
});

fn media_type(name: &str) -> &'static str {
    match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    }
}

/// The web console
#[utoipa::path(get, path = "/", tag = "console", operation_id = "console_page",
    responses((status = OK, description = "Its page", body = String, content_type = "text/html")))]
pub(super) async fn page(headers: HeaderMap) -> Reply {
    send("index.html", &headers)
}

/// A file of the web console
#[utoipa::path(get, path = "/console/{file}", tag = "console", operation_id = "console_file",
    params(("file" = String, Path)),
    responses((status = OK, description = "A script, a style sheet or an image")))]
pub(super) async fn file(Name(file): Name, headers: HeaderMap) -> Reply {
    send(&file, &headers)
}

fn send(name: &str, request: &HeaderMap) -> Reply {
    let asset =
        ASSETS.get(name).ok_or_else(|| Error::not_found(format!("the console has no file {name:?}")))?;
    let headers = [
        (CONTENT_TYPE, asset.media_type),
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "no-referrer"),
        // The browser asks each time, so that an upgrade never leaves it with a mix of versions.
        (CACHE_CONTROL, "no-cache"),
        (ETAG, &asset.etag),
    ];
    if request.get(IF_NONE_MATCH).is_some_and(|known| *known == asset.etag) {
        return Ok((StatusCode::NOT_MODIFIED, headers).into_response());
    }
    Ok((headers, asset.text).into_response())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_source_file_is_embedded() {
        for entry in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/console/src")).unwrap() {
            let name = entry.unwrap().file_name().into_string().unwrap();
            assert!(
                name.ends_with(".d.ts") || ASSETS.contains_key(name.as_str()),
                "{name} is not in SOURCES"
            );
        }
    }

    #[test]
    fn the_chart_library_is_cut_out_whole() {
        assert!(PLOTLY.starts_with("/**\n* plotly.js v"));
        assert!(PLOTLY.trim_end().ends_with("return Plotly;\n}));"));
    }
}
