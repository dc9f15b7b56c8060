package wire

import (
	"bytes"
	"encoding/binary"
	"io"
	"math/rand/v2"
	"testing"
	"testing/synctest"
)

func yamuxFrame(flags uint16, body []byte) []byte {
	header := binary.BigEndian.AppendUint16([]byte{0, yamuxData}, flags)
	header = binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(header, 1), uint32(len(body)))
	return append(header, body...)
}

// bodies returns the data of whole frames, and the longest that one announces.
func bodies(frames []byte) (data []byte, maxSize int) {
	for len(frames) >= yamuxHeaderSize && frames[1] != yamuxPing {
		size := int(yamuxBodySize(frames))
		end := min(yamuxHeaderSize+size, len(frames))
		data = append(data, frames[yamuxHeaderSize:end]...)
		frames = frames[end:]
		maxSize = max(maxSize, size)
	}
	return data, maxSize
}

func FuzzYamuxReader(f *testing.F) {
	f.Add(append(yamuxFrame(1, []byte("abc")), openStream1...), uint32(0))
	f.Add(yamuxFrame(1, nil), uint32(3*maxSegment+1))
	f.Add([]byte("\x00\x00\x00\x00\x00\x00\x00\x01\xff\xff\xff\xff"), uint32(maxSegment))
	f.Fuzz(func(t *testing.T, sent []byte, long uint32) {
		body := make([]byte, long%(4*maxSegment))
		_, _ = rand.NewChaCha8([32]byte{}).Read(body)
		sent = append(bytes.Clone(sent), yamuxFrame(1, body)...)
		passed, _ := io.ReadAll(newYamuxReader(bytes.NewReader(sent), false))
		want, _ := bodies(sent)
		if got, maxSize := bodies(passed); !bytes.Equal(got, want) || maxSize > maxSegment {
			t.Fatalf("%d bytes became %d, in parts of up to %d", len(want), len(got), maxSize)
		}
	})
}

func TestAConnectionIsNotReadFarAheadOfItsStreams(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source := bytes.NewReader(yamuxFrame(0, make([]byte, 8<<20)))
		r := newYamuxReader(source, true)
		go func() { _, _ = io.Copy(io.Discard, r) }()
		defer r.close()
		for consumed := int64(0); consumed < 4<<20; consumed += maxSegment {
			synctest.Wait()
			ahead := source.Size() - int64(source.Len()) - consumed - yamuxHeaderSize
			if ahead != maxUnread+maxSegment {
				t.Fatalf("%d bytes ahead", ahead)
			}
			r.consumed(maxSegment)
		}
	})
}
