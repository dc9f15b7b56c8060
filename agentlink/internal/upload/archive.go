package upload

import (
	"bufio"
	"compress/gzip"
	"context"
	"errors"
	"io"

	"github.com/klauspost/compress/s2"

	"github.com/nexusd/nexusd/agentlink/internal/share"
	"github.com/nexusd/nexusd/internal/wire"
)

// unpack takes a tar, plain or compressed, and with or without a folder around its content.
func (u *upload) unpack(ctx context.Context) (wire.Stored, error) {
	unpacked, err := u.part.Unpack(ctx, u.archive())
	if errors.Is(err, share.ErrNoTopFolder) {
		unpacked, err = u.part.UnpackLoose(ctx, u.archive())
	}
	return wire.Stored{
		Path: u.Target.Path, Size: unpacked.Bytes, Files: unpacked.Files, Folders: unpacked.Folders,
		LeftOut: unpacked.LeftOut,
	}, err
}

const s2Magic = "\xff\x06\x00\x00S2sTwO"

func (u *upload) archive() io.Reader {
	content := func() *bufio.Reader {
		return bufio.NewReaderSize(io.NewSectionReader(u.part.File(), 0, u.mark.Received), wire.MaxChunk)
	}
	if unzipped, err := gzip.NewReader(content()); err == nil {
		return unzipped
	}
	if magic, _ := content().Peek(len(s2Magic)); string(magic) == s2Magic {
		return s2.NewReader(content())
	}
	return content()
}
