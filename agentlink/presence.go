package agentlink

import (
	"errors"
	"os"
	"path/filepath"
	"time"

	"github.com/gofrs/flock"
	"github.com/rs/zerolog"
)

func presencePath(stateDir string) string { return filepath.Join(stateDir, "running.lock") }

// markRunning holds a lock that ends with the process, however that ends. It is
// shared, because it is the broker that decides between two processes.
func markRunning(stateDir string, log zerolog.Logger) (unmark func()) {
	lock := flock.New(presencePath(stateDir))
	if err := lock.RLock(); err != nil {
		log.Warn().Err(err).Msg(`"agentlink status" will not see this process`)
	}
	return func() { _ = lock.Close() } // the process's end releases it too
}

// isRunning reports whether a process serves the node in stateDir.
func isRunning(stateDir string) (bool, error) {
	lock := flock.New(presencePath(stateDir), flock.SetFlag(os.O_RDWR))
	for range 3 { // another look may hold it for a moment
		switch free, err := lock.TryLock(); {
		case errors.Is(err, os.ErrNotExist):
			return false, nil
		case err != nil:
			return false, err
		case free:
			return false, lock.Close()
		}
		time.Sleep(5 * time.Millisecond)
	}
	return true, nil
}
