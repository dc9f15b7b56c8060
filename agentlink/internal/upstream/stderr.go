package upstream

import (
	"io"
	"strings"
	"sync"
)

const (
	startupLogSize = 2 << 10
	// Shorter values, such as "1" or "true", are no secrets and would blot the text.
	minSecretLength = 6
)

// startupLog keeps the end of a child's stderr, to explain a failed start. It
// stops at the first call, after which a server may print tool arguments.
type startupLog struct {
	env    map[string]string
	copyTo io.Writer

	mu      sync.Mutex
	tail    []byte
	stopped bool
}

func (l *startupLog) Write(p []byte) (int, error) {
	if l.copyTo != nil {
		_, _ = l.copyTo.Write(p) // the child must not suffer for our stderr
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.stopped {
		l.tail = append(l.tail, p...)
		// More than is shown, so that a secret at the cut is still recognised.
		l.tail = l.tail[max(len(l.tail)-8*startupLogSize, 0):]
	}
	return len(p), nil
}

func (l *startupLog) stop() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.tail, l.stopped = nil, true
}

// text leaves out the values of the server's configured variables.
func (l *startupLog) text() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	text := string(l.tail)
	for name, value := range l.env {
		if len(value) >= minSecretLength {
			text = strings.ReplaceAll(text, value, "$"+name)
		}
	}
	return strings.TrimSpace(text[max(len(text)-startupLogSize, 0):])
}
