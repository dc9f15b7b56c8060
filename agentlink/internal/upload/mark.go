package upload

import (
	"crypto/sha256"
	"encoding/binary"
	"os"

	"github.com/nexusd/nexusd/internal/wire"
)

// mark says how much of a part is without a gap. It is saved after each chunk but never synced, so a power cut can
// leave it ahead of the part. Sum shows that.
type mark struct {
	Received int64
	// Size is what the last writer said of the whole file, or wire.Unknown.
	Size int64
	Sum  [sha256.Size]byte
}

func emptyMark() mark { return mark{Size: wire.Unknown, Sum: sha256.Sum256(nil)} }

// readMark takes a missing or damaged mark for an empty one.
func readMark(path string) (m mark) {
	data, _ := os.ReadFile(path)
	if _, err := binary.Decode(data, binary.BigEndian, &m); err != nil || m.Received < 0 {
		return emptyMark()
	}
	return m
}

func (m mark) save(file *os.File) error {
	data := binary.BigEndian.AppendUint64(make([]byte, 0, 8+8+sha256.Size), uint64(m.Received))
	data = binary.BigEndian.AppendUint64(data, uint64(m.Size))
	_, err := file.WriteAt(append(data, m.Sum[:]...), 0)
	return err
}

// resumeAt leaves a client at least one byte to send, since curl makes no request for a file that has none left.
func (m mark) resumeAt() int64 {
	if m.Received == m.Size {
		return max(m.Received-1, 0)
	}
	return m.Received
}
