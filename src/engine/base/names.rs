//! Enums that users spell out, and help for those who misspell them.

use super::text;

/// An enum whose values have fixed names on the wire.
pub trait Named: Copy + 'static {
    const ALL: &'static [Self];

    fn name(self) -> &'static str;
}

/// Declares an enum with a wire name for each value, for serde, OpenAPI and `Display` alike.
///
/// A name is matched as `tt`, because utoipa silently ignores a rename that arrives as a `literal`.
macro_rules! named_enum {
    ($(#[$meta:meta])* pub enum $enum:ident {
        $($(#[$variant_meta:meta])* $variant:ident = $name:tt,)*
    }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(serde::Serialize, serde::Deserialize, utoipa::ToSchema)]
        pub enum $enum {
            $($(#[$variant_meta])* #[serde(rename = $name)] $variant,)*
        }

        impl $crate::engine::base::names::Named for $enum {
            const ALL: &'static [Self] = &[$(Self::$variant),*];

            fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }

        impl std::fmt::Display for $enum {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                formatter.write_str($crate::engine::base::names::Named::name(*self))
            }
        }
    };
}
pub(crate) use named_enum;

/// The spelling in which names are compared: case is ignored, and `-` equals `_`.
pub fn normalize(name: &str) -> String {
    text::strip_mark(name).trim().to_lowercase().replace('-', "_")
}

/// Finds the value that `text` names, or says which one comes nearest.
pub fn parse<T: Named>(text: &str) -> Result<T, String> {
    let wanted = normalize(text);
    let found = T::ALL.iter().find(|value| normalize(value.name()) == wanted);
    found.copied().ok_or_else(|| {
        let names: Vec<_> = T::ALL.iter().map(|value| value.name()).collect();
        unknown("value", text, &names)
    })
}

pub fn unknown(kind: &str, text: &str, valid: &[&str]) -> String {
    let shown = excerpt(text);
    let all = valid.join(", ");
    match nearest(&shown, valid.iter().copied()) {
        Some(name) => format!("unknown {kind} `{shown}`; did you mean `{name}`? Valid: {all}"),
        None => format!("unknown {kind} `{shown}`; none is accepted here"),
    }
}

pub fn nearest<'a>(text: &str, valid: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let wanted = normalize(text);
    valid.min_by_key(|name| strsim::osa_distance(&wanted, &normalize(name)))
}

/// Cuts users' text to a length that suits a message.
pub fn excerpt(text: &str) -> String {
    match text.char_indices().nth(200) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

/// Quotes the first few names of a list, and counts the rest.
pub fn list<T: AsRef<str>>(names: &[T]) -> String {
    const SHOWN: usize = 20;
    let quote = |name: &T| format!("`{}`", excerpt(name.as_ref()));
    let shown: Vec<_> = names.iter().take(SHOWN).map(quote).collect();
    match names.len().saturating_sub(SHOWN) {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
