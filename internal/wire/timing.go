package wire

import (
	"encoding/binary"
	"time"
)

// AskForTiming changes the payload of a Call frame, so that the node reports how long the call ran. It needs
// FeatureTimings, which is known only once the call has a link.
func AskForTiming(payload []byte) { payload[0] |= flagTiming }

// TimingFrame reports how long call id ran on the node. It is a duration, so that the two clocks need not agree.
func TimingFrame(id uint64, ran time.Duration) Frame {
	return Frame{KindTiming, id, binary.AppendVarint(nil, int64(ran))}
}

// DecodeTiming undoes TimingFrame. The duration is the node's claim, and may be any number.
func DecodeTiming(f Frame) (time.Duration, error) {
	ran, n := binary.Varint(f.Payload)
	if n <= 0 {
		return 0, violation("a timing without a duration")
	}
	return time.Duration(ran), nil
}
