package limits

import (
	"crypto/tls"
	"encoding/binary"
	"io"
	"net/http"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/wire"
)

// rawLink writes a link's frames byte by byte, so that it can begin one and never finish it.
type rawLink struct{ stream io.ReadWriter }

// The numbers of the frames that wire keeps to itself.
const (
	kindBegin wire.Kind = 17
	kindAbort wire.Kind = 19
)

func openRawLink(b *testbed.Broker, token string) rawLink {
	tlsConfig := &tls.Config{RootCAs: b.RootCAs()}
	session := must.Get(wire.DialWebSocket(b.T.Context(),
		&http.Transport{TLSClientConfig: tlsConfig, DisableKeepAlives: true}, b.URL, token))
	b.T.Cleanup(func() { _ = session.Close() })
	return rawLink{must.Get(session.Open(b.T.Context()))}
}

func (l rawLink) send(kind wire.Kind, id uint64, payload []byte) {
	header := binary.BigEndian.AppendUint64([]byte{byte(kind)}, id)
	must.Get(l.stream.Write(append(binary.BigEndian.AppendUint32(header, uint32(len(payload))), payload...)))
}

func (l rawLink) announce(kind wire.Kind, id uint64, size int) {
	l.send(kindBegin, id, binary.BigEndian.AppendUint32([]byte{byte(kind)}, uint32(size)))
}

// next returns the id of the next frame of this kind.
func (l rawLink) next(kind wire.Kind) uint64 {
	for header := make([]byte, 13); ; {
		must.Get(io.ReadFull(l.stream, header))
		must.Get(io.CopyN(io.Discard, l.stream, int64(binary.BigEndian.Uint32(header[9:]))))
		if wire.Kind(header[0]) == kind {
			return binary.BigEndian.Uint64(header[1:])
		}
	}
}

func (l rawLink) handshake(tool string) {
	l.send(wire.KindHello, 0, []byte(
		`{"version":1,"boot":"b","generation":1,"manifest":{"servers":[{"name":"fake","status":"ready","tools":[`+
			mock.Definition(tool)+`]}]}}`))
	l.next(wire.KindWelcome)
}
