//go:build linux

package netem

import (
	"encoding/json"
	"errors"
	"math/rand/v2"
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// slots bounds the packets in flight one way: at 25 ms, nearly 2 GB/s.
	slots = 1 << 15
	// batch keeps one busy direction from starving the other.
	batch = 64
	// batchDelay lets packets gather on a busy link, since a wake-up for each would cost more than relaying it.
	batchDelay = 150 * time.Microsecond

	// The relay inherits the TUN devices as these descriptors.
	edgeFD = 3
	nodeFD = 4
)

type relayConfig struct {
	Link Link
	Seed uint64
}

type packet struct {
	due  time.Time
	size int
	data [mtu]byte
}

// direction holds the packets that travel one way.
type direction struct {
	link     Link
	from, to int
	random   *rand.Rand
	ring     []packet
	// head and tail count the packets delivered and accepted.
	head, tail int
	// idleAt is when the rate limit will have passed all that is queued. It is a token bucket one packet deep.
	idleAt time.Time
}

// Relay carries packets between the two TUN devices that it inherited, until it is killed.
func Relay(encodedConfig string) error {
	var config relayConfig
	if err := json.Unmarshal([]byte(encodedConfig), &config); err != nil {
		return err
	}
	// A real link never waits for a CPU. If this fails, the link only has more jitter.
	runtime.LockOSThread()
	_ = unix.Setpriority(unix.PRIO_PROCESS, unix.Gettid(), -15)

	var directions []*direction
	for _, ends := range [][2]int{{edgeFD, nodeFD}, {nodeFD, edgeFD}} {
		if err := unix.SetNonblock(ends[0], true); err != nil {
			return err
		}
		directions = append(directions, &direction{
			link: config.Link, from: ends[0], to: ends[1], ring: make([]packet, slots),
			random: rand.New(rand.NewPCG(config.Seed, uint64(ends[0]))),
		})
	}
	for {
		busiest := 0
		for _, d := range directions {
			accepted, err := d.accept()
			if err != nil {
				return err
			}
			busiest = max(busiest, accepted, d.deliver())
		}
		switch {
		case busiest == 0:
			awaitWork(directions)
		case busiest < batch:
			pause := unix.NsecToTimespec(int64(batchDelay))
			_ = unix.Nanosleep(&pause, nil) // waking early is harmless
		}
	}
}

func awaitWork(directions []*direction) {
	wait := time.Second
	var inputs []unix.PollFd
	for _, d := range directions {
		inputs = append(inputs, unix.PollFd{Fd: int32(d.from), Events: unix.POLLIN})
		if d.head < d.tail {
			wait = min(wait, time.Until(d.ring[d.head%slots].due))
		}
	}
	timeout := unix.NsecToTimespec(int64(max(wait, 0)))
	_, _ = unix.Ppoll(inputs, &timeout, nil) // the next read reports a broken device
}

// accept reads waiting packets into the ring, and returns how many it read.
func (d *direction) accept() (int, error) {
	now := time.Now()
	for count := range batch {
		p := &d.ring[d.tail%slots]
		size, err := unix.Read(d.from, p.data[:])
		if errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EINTR) {
			return count, nil
		} else if err != nil {
			return count, err
		}
		// One slot stays free, to read into.
		if sent, kept := d.transmit(now, size); kept && d.tail-d.head < slots-1 {
			p.size = size
			p.due = sent.Add(d.link.RoundTrip / 2)
			d.tail++
		}
	}
	return batch, nil
}

// transmit says when a packet has passed the rate limit, and whether it survives.
func (d *direction) transmit(now time.Time, size int) (sent time.Time, kept bool) {
	if d.idleAt.Before(now) {
		d.idleAt = now
	}
	if d.link.BitsPerSecond > 0 {
		if d.idleAt.Sub(now) > d.link.Queue {
			return now, false
		}
		d.idleAt = d.idleAt.Add(time.Duration(float64(8*size) / d.link.BitsPerSecond * float64(time.Second)))
	}
	return d.idleAt, d.random.Float64() >= d.link.Loss
}

// deliver writes the packets that are due, and returns how many.
func (d *direction) deliver() (count int) {
	now := time.Now()
	for ; count < batch && d.head < d.tail; count++ {
		p := &d.ring[d.head%slots]
		if p.due.After(now) {
			break
		}
		_, _ = unix.Write(d.to, p.data[:p.size]) // a refused packet is a lost one
		d.head++
	}
	return count
}
