//! Writing replies in either version of the protocol.

#[derive(Default)]
pub struct Reply {
    pub bytes: Vec<u8>,
    pub resp3: bool,
}

impl Reply {
    fn header(&mut self, marker: u8, number: usize) -> &mut Self {
        self.bytes.push(marker);
        self.bytes.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
        self.raw(b"\r\n")
    }

    fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.bytes.extend_from_slice(bytes);
        self
    }

    pub fn status(&mut self, text: &str) -> &mut Self {
        self.raw(b"+").raw(text.as_bytes()).raw(b"\r\n")
    }

    /// `text` starts with the error's code, and may hold what the client sent.
    pub fn error(&mut self, text: &str) -> &mut Self {
        self.raw(b"-").raw(postern_proto::one_line(text, 300).as_bytes()).raw(b"\r\n")
    }

    pub fn integer(&mut self, value: usize) -> &mut Self {
        self.header(b':', value)
    }

    pub fn bulk(&mut self, value: impl AsRef<[u8]>) -> &mut Self {
        self.header(b'$', value.as_ref().len()).raw(value.as_ref()).raw(b"\r\n")
    }

    pub fn null(&mut self) -> &mut Self {
        self.raw(if self.resp3 { b"_\r\n" } else { b"$-1\r\n" })
    }

    pub fn array(&mut self, len: usize) -> &mut Self {
        self.header(b'*', len)
    }

    pub fn map(&mut self, pairs: usize) -> &mut Self {
        if self.resp3 { self.header(b'%', pairs) } else { self.array(2 * pairs) }
    }

    pub fn push(&mut self, len: usize) -> &mut Self {
        self.header(if self.resp3 { b'>' } else { b'*' }, len)
    }

    /// Lets go of the room that a burst took, since most connections are idle most of the time.
    pub fn clear(&mut self) {
        if self.bytes.len() * 8 < self.bytes.capacity() {
            self.bytes = Vec::new();
        }
        self.bytes.clear();
    }
}
