// Package wire is the link between a node and its broker: typed frames over a
// yamux or QUIC session. It serves both ends, and has no stable Go API.
//
// The node dials and opens the calls stream. The broker opens the files stream when it first needs it. A lane is a
// further connection whose Hello says so; it carries only heartbeats and the streams for files.
//
//	node → broker                      broker → node
//	Auth (QUIC only)
//	Hello                              Claim... and Welcome, or Goodbye
//	Manifest, when its tools change    FleetHints, WantLanes
//	                                   Call
//	Notice..., Timing, then one of     Ack, once the outcome has arrived
//	  Result, RPCError or Failure      Cancel, Hold, Resend, Keep
//	Ping, Pong, Goodbye                Ping, Pong, Goodbye
//
//	Chunk or Failure                   Read        (files stream, in order)
//	Chunk or Failure                   Write       (writes stream, in order)
//
// The protocol grows without a new Version. The Hello and the Welcome list each end's Features.
// An end refuses a stream whose type it does not know, and skips such an optional frame; the link lives on.
package wire

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
)

// Version is the link protocol's version. Both ends must have the same, so additions are Features.
const Version = 1

// Kind is a frame's type.
type Kind byte

// The required frame kinds: an unknown one ends the link. Their numbers are on the wire, so add at the end.
const (
	KindAuth       Kind = iota + 1 // the device token
	KindHello                      // Hello
	KindWelcome                    // Welcome
	KindGoodbye                    // fault.Error: why this end is leaving
	KindManifest                   // Manifest
	KindFleetHints                 // FleetHints
	KindWantLanes                  // open lanes, until there are MaxLanes
	KindCall                       // Call
	KindCancel                     // stop the call and forget it
	KindAck                        // the outcome arrived; forget it
	KindNotice                     // an MCP notification: its method, a space and its params
	KindResult                     // an MCP result
	KindRPCError                   // a JSON-RPC error object from an attached server
	KindFailure                    // fault.Error
	kindPing                       // the id is the sender's clock
	kindPong                       // the id of the ping
	kindBegin                      // the kind and size of a frame that follows in pieces
	kindPiece                      // its next bytes
	kindAbort                      // no more of them will come
	kindRead                       // FileRead
	kindChunk                      // the bytes that were asked for
	KindHold                       // there is no memory for the outcome; stop sending it, and keep it
	KindResend                     // now there is
	KindKeep                       // keep the call for Timing.Keep without a link; it may overtake its Call
	KindClaim                      // Origin: this id now stands for that kept call of an earlier broker process
	kindWrite                      // FileWrite and its bytes; an empty Chunk says that they are stored
	KindPlace                      // between brokers: the status of a node's link
	KindLink                       // between brokers: an agentlink node's link has begun or ended, or should end
	KindRoute                      // between brokers: the link that a call's id belongs to
	kindSection                    // the plain and the compressed size of the bytes that the next pieces carry
	endRequired
)

const firstOptional Kind = 128

// The optional frame kinds, which a peer may skip. Add them before endOptional.
const (
	KindTiming = firstOptional + iota // how long the call ran; it comes before the outcome
	endOptional
)

// The types of the streams that ServeFiles and ServeWrites answer.
const (
	FilesStream  = kindRead
	WritesStream = kindWrite
)

// skipped reports an optional kind that this build does not know.
func (k Kind) skipped() bool { return k >= endOptional }

// invalid reports a required kind that this build does not know.
func (k Kind) invalid() bool { return k == 0 || k >= endRequired && k < firstOptional }

// Frame is one message. Its ID names the call that it belongs to, if any.
type Frame struct {
	Kind    Kind
	ID      uint64
	Payload []byte
}

// Large reports whether the frame travels in pieces, so that others can overtake it.
func (f Frame) Large() bool { return len(f.Payload) > pieceSize }

func (f Frame) size() int64 { return int64(headerSize + len(f.Payload)) }

const (
	headerSize = 1 + 8 + 4
	pieceSize  = 32 << 10
	// maxTransfers bounds the frames that are in pieces at once, and with that the receiver's memory.
	maxTransfers = 4
)

// ErrProtocol reports bytes that no correct peer sends.
var ErrProtocol = errors.New("link protocol violation")

func violation(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrProtocol, fmt.Sprintf(format, args...))
}

type header [headerSize]byte

func (h *header) read(r io.Reader) error {
	_, err := io.ReadFull(r, h[:])
	return err
}

func (h *header) kind() Kind    { return Kind(h[0]) }
func (h *header) id() uint64    { return binary.BigEndian.Uint64(h[1:]) }
func (h *header) length() int64 { return int64(binary.BigEndian.Uint32(h[9:])) }

func appendHeader(out []byte, kind Kind, id uint64, length int) []byte {
	out = binary.BigEndian.AppendUint64(append(out, byte(kind)), id)
	return binary.BigEndian.AppendUint32(out, uint32(length))
}

func appendFrame(out []byte, kind Kind, id uint64, payload []byte) []byte {
	return append(appendHeader(out, kind, id, len(payload)), payload...)
}

// skip discards n bytes of r.
func skip(r io.Reader, n int64) error {
	_, err := io.CopyN(io.Discard, r, n)
	return err
}
