//! Listing blobs. A listing is whole or an error.

use aws_smithy_xml::decode::{Document, ScopedDecoder, XmlDecodeError, try_data};

use super::client::{Ask, Container};
use crate::origin::http::{Fault, collect};
use crate::origin::policy::{Call, Kind};
use crate::origin::{ListPage, ListRequest, Listed, StoreError};

/// A page has at most 5,000 names of 1,024 characters.
const MOST_PAGE_BYTES: u64 = 128 << 20;

pub async fn page(container: &Container, request: &ListRequest) -> Result<ListPage, StoreError> {
    let mut call = Call::new(container, Kind::List, &request.prefix);
    if request.start_after.is_some() {
        // An account with a hierarchical namespace has another order, in which a start would pass over keys.
        let cause = "Azure's listings can't begin in the middle".into();
        return Err(StoreError::Refused { action: call.action(), status: 501, code: String::new(), cause });
    }
    let ask = &Ask::container()
        .query("comp", Some("list"))
        .query("prefix", Some(&*request.prefix).filter(|prefix| !prefix.is_empty()))
        .query("delimiter", request.delimiter.then_some("/"))
        .query("marker", request.token.as_deref())
        .query("maxresults", request.max_keys.map(|most| most.clamp(1, 5000).to_string()).as_deref());
    let progress = &call.progress.clone();
    let list = |_| async move {
        let text =
            collect(container.send(ask).await?.into_body(), "a listing", MOST_PAGE_BYTES, progress).await?;
        let page = parse(&text).map_err(|error| Fault::BadReply(format!("it isn't a listing: {error}")))?;
        let keys = page.objects.iter().map(|object| &object.key).chain(&page.prefixes);
        match keys.into_iter().find(|key| !key.starts_with(&request.prefix)) {
            Some(key) => Err(Fault::BadReply(format!("{key:?} is outside the prefix"))),
            None => Ok(page),
        }
    };
    Ok(call.hold(&(), list).await?.0)
}

fn parse(text: &[u8]) -> Result<ListPage, XmlDecodeError> {
    // The parser takes a document that breaks off between two entries for a whole one.
    if !text.trim_ascii_end().ends_with(b"</EnumerationResults>") {
        return Err(XmlDecodeError::custom("it doesn't end like one"));
    }
    let (mut document, mut page) = (Document::try_from(text)?, ListPage::default());
    let mut root = document.root_element()?;
    while let Some(mut part) = root.next_tag() {
        if part.start_el().matches("NextMarker") {
            page.next = Some(try_data(&mut part)?.into_owned()).filter(|marker| !marker.is_empty());
        } else if part.start_el().matches("Blobs") {
            while let Some(mut entry) = part.next_tag() {
                let is_prefix = entry.start_el().matches("BlobPrefix");
                let fields = Fields::of(&mut entry)?;
                match is_prefix {
                    true => page.prefixes.push(fields.name),
                    false => page.objects.push(fields.listed()?),
                }
            }
        }
    }
    Ok(page)
}

#[derive(Default)]
struct Fields {
    name: String,
    size: Option<u64>,
    etag: Option<String>,
    modified: Option<String>,
    is_directory: bool,
}

impl Fields {
    fn of(entry: &mut ScopedDecoder) -> Result<Self, XmlDecodeError> {
        let mut fields = Self::default();
        while let Some(mut field) = entry.next_tag() {
            if field.start_el().matches("Name") {
                // So a name is sent if XML can't hold it.
                let is_encoded = field.start_el().attr("Encoded") == Some("true");
                let name = try_data(&mut field)?;
                let decoded = || percent_encoding::percent_decode_str(&name).decode_utf8_lossy().into_owned();
                fields.name = if is_encoded { decoded() } else { name.to_string() };
            } else if field.start_el().matches("Properties") {
                while let Some(mut property) = field.next_tag() {
                    match &*property.start_el().local().to_owned() {
                        "Content-Length" => fields.size = try_data(&mut property)?.parse().ok(),
                        "Etag" => fields.etag = Some(try_data(&mut property)?.into()),
                        "Last-Modified" => fields.modified = Some(try_data(&mut property)?.into()),
                        "ResourceType" => fields.is_directory = try_data(&mut property)? == "directory",
                        _ => {}
                    }
                }
            }
        }
        Ok(fields)
    }

    fn listed(self) -> Result<Listed, XmlDecodeError> {
        let size = self.size.ok_or_else(|| XmlDecodeError::custom(format!("{:?} has no size", self.name)))?;
        let key = if self.is_directory { self.name + "/" } else { self.name };
        Ok(Listed::new(key, size, self.etag.as_deref(), super::time(self.modified.as_deref()).as_ref()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_keeps_odd_names_and_is_refused_if_it_breaks_off() {
        let blob = |name: &str, more: &str| {
            format!(
                "<Blob>{name}<Properties><Etag>0x1</Etag><Content-Length>0</Content-Length>{more}</Properties></Blob>"
            )
        };
        let blobs = [
            blob("<Name> a&amp;b//c </Name>", ""),
            blob("<Name Encoded=\"true\">x%01</Name>", ""),
            blob("<Name>d</Name>", "<ResourceType>directory</ResourceType>"),
        ];
        let start = format!("\u{feff}<?xml version=\"1.0\"?><EnumerationResults><Blobs>{}", blobs.concat());
        let whole = format!("{start}</Blobs><NextMarker /></EnumerationResults>");
        let page = parse(whole.as_bytes()).unwrap();
        assert_eq!(Vec::from_iter(page.objects.iter().map(|it| &it.key)), [" a&b//c ", "x\u{1}", "d/"]);
        assert_eq!(page.next, None);
        assert!(parse(start.as_bytes()).is_err());
    }
}
