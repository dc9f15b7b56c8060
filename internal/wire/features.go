package wire

import "slices"

// Feature names something beyond the base protocol. An end sends what belongs to a feature only
// if Conn.Supports it. To add one, declare it here and list it in Features.
type Feature string

const (
	// FeatureOptionalFrames says that the end skips optional frames that it does not know.
	FeatureOptionalFrames Feature = "optional-frames"
	// FeatureTypedStreams says that the end accepts further streams, and refuses types that it does not know.
	FeatureTypedStreams Feature = "typed-streams"
	// FeatureUploads says that the end knows the writes stream, and the requests under FilesPath.
	FeatureUploads Feature = "uploads"
	// FeatureKeptCalls says that the end knows Keep and Claim, by which a call outlives its broker's process.
	FeatureKeptCalls Feature = "kept-calls"
	// FeatureTimings says that the end knows AskForTiming and the Timing frame.
	FeatureTimings Feature = "timings"
	// FeatureZstd says that the end inflates the compressed sections of large frames.
	FeatureZstd Feature = "zstd"
)

// Features lists what this build announces in its Hello or Welcome.
func Features() []Feature {
	return []Feature{
		FeatureOptionalFrames, FeatureTypedStreams, FeatureUploads, FeatureKeptCalls, FeatureTimings, FeatureZstd,
	}
}

// SetPeerFeatures takes those of the peer's Hello or Welcome, before other goroutines use the link.
// Unknown ones are ignored.
func (c *Conn) SetPeerFeatures(announced []Feature) {
	c.features = slices.DeleteFunc(Features(), func(f Feature) bool { return !slices.Contains(announced, f) })
	c.compressor.enabled.Store(c.Supports(FeatureZstd))
}

// Supports reports whether both ends have announced f.
func (c *Conn) Supports(f Feature) bool { return slices.Contains(c.features, f) }
