//! Files that are sent to the server.

use std::fs;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};

use serde_json::json;

use super::{Reply, Server};
use crate::support::Place;

const FILE: [(&str, &str); 1] = [("Content-Type", "application/octet-stream")];

fn put(server: &Server, folder: &str, name: &str, text: &str) -> Reply {
    let mut query = form_urlencoded::Serializer::new(String::new());
    let query = query.append_pair("folder", folder).append_pair("name", name).finish();
    server.ask("PUT", &format!("api/upload?{query}"), &FILE, text)
}

#[test]
fn an_upload_stays_within_its_folder_and_its_limits_and_replaces_nothing() {
    let place = Place::new();
    let server = Server::start(&place, "subject");
    let before = place.contents("subject");
    put(&server, "..", "a.txt", "a").refused(403, "leads outside");
    for name in ["../a.txt", "b/../../a.txt", r"..\a.txt", "/a.txt", ""] {
        put(&server, ".", name, "a").refused(400, "is not a name within a folder");
    }
    put(&server, ".", ".git/a.txt", "a").refused(400, "is hidden");
    put(&server, ".", "a.journal", "a").refused(400, "is no picture");
    put(&server, ".", &format!("{}a.txt", "b/".repeat(16)), "a").refused(400, "folders deep");
    let route = "api/upload?folder=.&name=a.txt";
    server.ask("PUT", route, &[("Content-Type", "text/plain")], "a").refused(415, "not a file");
    server
        .ask("PUT", route, &[FILE[0], ("Transfer-Encoding", "chunked")], "a")
        .refused(411, "long");
    let kept = put(&server, ".", "00.txt", "another caption").json();
    assert_eq!([&kept[0]["stored"], &kept[0]["is_new"]], [&json!(null), &json!(false)]);

    // One is too long, and one breaks off.
    for (len, answer) in [(1u64 << 30, "413"), (100, "broke off")] {
        let host = server.root.trim_start_matches("http://").trim_end_matches('/');
        let mut stream = TcpStream::connect(host).unwrap();
        let head = format!("Host: {host}\r\nContent-Type: {}\r\nContent-Length: {len}", FILE[0].1);
        write!(stream, "PUT /{route} HTTP/1.1\r\n{head}\r\n\r\nhalf").unwrap();
        stream.shutdown(Shutdown::Write).unwrap();
        let mut text = String::new();
        stream.read_to_string(&mut text).ok();
        assert!(text.contains(answer), "{text}");
    }
    assert!(place.contents("subject") == before && place.names("subject").len() == 24);

    #[cfg(unix)]
    {
        std::os::unix::fs::symlink(place.at("model"), place.at("subject/door")).unwrap();
        put(&server, ".", "door/a.txt", "a").refused(403, "leads outside");
    }
    let long = "a".repeat(1 << 20);
    assert_eq!(put(&server, "new", "b/a.txt", &long).json()[0]["stored"], "b/a.txt");
    assert!(fs::read_to_string(place.at("subject/new/b/a.txt")).unwrap() == long);
}
