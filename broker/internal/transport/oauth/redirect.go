package oauth

import (
	"path"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/internal/lazyregexp"
	"github.com/nexusd/nexusd/internal/wire"
)

// refusedSchemes are patterns of the schemes that no app may be answered at.
var refusedSchemes = strings.Fields(strings.Join([]string{
	// They run in the browser, or show what is on the owner's machine. One letter is a Windows drive.
	"javascript vbscript livescript jscript mocha data blob about view-source file filesystem jar res resource " +
		"content chrome chrome-untrusted chrome-search devtools edge mhtml mk its ?",
	// They would take the code to another machine, while the consent page says that it stays on this one.
	"ws wss ftp ftps sftp tftp scp ssh telnet tn3270 rlogin gopher gemini dict ldap ldaps smb cifs nfs afp dav davs " +
		"webdav webdavs git svn rsync rtsp rtsps rtmp mms vnc rdp irc ircs xmpp sip sips news nntp snews imap imaps " +
		"pop pop3 smtp mailto sms tel callto facetime feed feeds webcal webcals ipfs ipns magnet *+ssh",
	// They have a browser, or a site's own handler, open a remote URL.
	"*-http *-https *+http *+https web+* ext+* intent android-app microsoft-edge* googlechrome* firefox* " +
		"opera opera-* brave vivaldi x-safari-* x-web-search read",
	// They are handlers of the system that install or run what a URL names.
	"ms-* search search-ms shell hcp jnlp jnlps itms itms-* itmss applescript help x-apple* x-man-page apt snap",
	// They reach no app, so the sign-in would end on a blank page: an out-of-band URN, or a URL without its scheme.
	"urn localhost",
}, " "))

// nestedURL finds a web address, escaped or not, that an app could be told to open.
var nestedURL = lazyregexp.New(`(?i)https?(:|%3a)(/|\\|%2f|%5c)`)

// isSafeRedirect takes HTTPS, HTTP on loopback, and an app's own scheme, whether we know that app or not.
func isSafeRedirect(text string) bool {
	u, ok := parseUnambiguous(text)
	switch {
	case !ok || u.Scheme == "":
		return false
	case u.Scheme == "https":
		return u.Hostname() != ""
	case u.Scheme == "http":
		return wire.IsLoopback(u.Hostname())
	}
	return !nestedURL.MatchString(text) && !slices.ContainsFunc(refusedSchemes, func(pattern string) bool {
		matches, _ := path.Match(pattern, u.Scheme) // the patterns are well formed
		return matches
	})
}
